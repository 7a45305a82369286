#!/bin/bash
# Writes Caffe, MXNet, OpenVINO and MediaPipe models, and beside each its own runtime's answers.
#
#     record_answers.sh ../recorded
#
# Needs Python 3.11 on Linux x86-64.
set -euo pipefail
here=$(dirname "$0") work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$1"

python3 -m venv "$work"
install() { "$work/bin/pip" install --quiet --no-compile "$@"; }
install mxnet==1.9.1 numpy==1.23.5 'protobuf<5' 'opencv-python-headless==4.10.*' \
    absl-py attrs autocfg flatbuffers matplotlib portalocker pyyaml scipy tqdm yacs
install --no-deps mediapipe==0.10.21 gluoncv==0.10.5.post0 openvino
for runtime in caffe mxnet openvino mediapipe; do
    "$work/bin/python" -B -W ignore "$here/${runtime}_models.py" "$@"
done
