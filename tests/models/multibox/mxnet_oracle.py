"""Runs MXNet's MultiBoxDetection, in MXNet's own interpreter: mxnet_oracle.py IN.npz OUT.npz"""

import json
import sys

import mxnet
import numpy as np

if __name__ == "__main__":
    given = np.load(sys.argv[1])
    heads = [mxnet.nd.array(given[name]) for name in ("cls_prob", "loc_pred", "anchor")]
    outputs = [
        mxnet.nd.contrib.MultiBoxDetection(*heads, **settings).asnumpy()
        for settings in json.loads(str(given["settings"]))
    ]
    np.savez(sys.argv[2], *outputs)
