"""`ssdserve.v1.Detector` as a Ray Serve application, with the whole pipeline in each replica."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any

import msgspec
import ray
from ray import serve
from ray.serve.grpc_util import RayServegRPCContext

from ssdserve.errors import DetectError, SetupError
from ssdserve.gpu.device import UseGpu
from ssdserve.models.catalogue import resolve_model
from ssdserve.proto import detector_pb2 as pb
from ssdserve.schema.model_spec import Engine
from ssdserve.server.in_process.pipeline import LocalPipeline
from ssdserve.server.protocols.auth import Tokens, bearer_token
from ssdserve.server.protocols.grpc.replies import failure_of, models_of, response_of
from ssdserve.server.protocols.grpc.requests import call_of
from ssdserve.server.protocols.grpc.rpc import status_of
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.system.credentials import environment_tokens

_REQUESTS_A_REPLICA = 64  # Ray's default of 5 would starve the batcher
_REQUESTS_WAITING = 256  # in each proxy; beyond them Ray refuses, and the client backs off


class _Arguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str | None = None
    default_model: str | None = None
    use_gpu: UseGpu = "yes"
    engine: Engine = "auto"
    replicas: Annotated[int, msgspec.Meta(ge=1)] | None = None  # None: one a GPU
    allow_anonymous: bool = False


def application(arguments: Mapping[str, Any]) -> serve.Application:
    """The builder that a Serve config names in `import_path`, and gives its `args`."""
    try:
        chosen = msgspec.convert(arguments, _Arguments, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"the application's args are not valid: {error}") from None
    gpus = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else 0
    deployment = serve.deployment(
        name="Detector",
        num_replicas=chosen.replicas or gpus or 1,
        ray_actor_options={"num_gpus": 0 if chosen.use_gpu == "no" else 1},
        max_ongoing_requests=_REQUESTS_A_REPLICA,
        max_queued_requests=_REQUESTS_WAITING,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
    )
    return deployment(_Replica).bind(chosen)


class _Replica:
    """Ray calls the method that is named as the RPC, and looks for the name `grpc_context`."""

    async def __init__(self, chosen: _Arguments) -> None:  # type: ignore[misc]
        tokens = environment_tokens()
        self._tokens = Tokens(tokens, required=bool(tokens))
        if not (self._tokens or chosen.allow_anonymous):
            raise SetupError(
                "Ray listens on every address, so anyone could use this server. Set SSDSERVE_TOKEN "
                "on every node, or `allow_anonymous: true` in the application's args"
            )
        self._pipeline = await asyncio.to_thread(_warm_pipeline, chosen)
        self._service = await self._pipeline.connect()

    async def check_health(self) -> None:
        """After a CUDA fault only a new process recovers, and failing here gets one."""
        if not self._service.ready:
            raise RuntimeError("the replica's worker has ended")

    async def Detect(
        self, request: pb.DetectRequest, grpc_context: RayServegRPCContext
    ) -> pb.DetectResponse:
        try:
            self._authenticate(grpc_context)
            return await self._detect(request)
        except DetectError as error:
            _fail(grpc_context, error)
            return pb.DetectResponse()

    async def DetectStream(
        self, requests: AsyncIterator[pb.DetectRequest], grpc_context: RayServegRPCContext
    ) -> AsyncIterator[pb.DetectResponse]:
        try:
            self._authenticate(grpc_context)
        except DetectError as error:
            _fail(grpc_context, error)
            yield failure_of("", error)  # the status travels only with a reply
            return
        async for request in requests:
            try:
                yield await self._detect(request)
            except DetectError as error:
                yield failure_of(request.id, error)

    async def ListModels(
        self, _: pb.ListModelsRequest, grpc_context: RayServegRPCContext
    ) -> pb.ListModelsResponse:
        try:
            self._authenticate(grpc_context)
            return models_of(self._service.info)
        except DetectError as error:
            _fail(grpc_context, error)
            return pb.ListModelsResponse()

    async def _detect(self, request: pb.DetectRequest) -> pb.DetectResponse:
        with self._service.request() as answering:
            # No deadline is passed on: when the caller's runs out, Ray cancels the call.
            data, admission = request.SerializeToString(), self._service.admission
            call, packed = call_of(data, answering, None, admission)
            reply = await self._service.detect(call, answering)
            return pb.DetectResponse.FromString(response_of(call.id, packed, reply))

    def _authenticate(self, context: RayServegRPCContext) -> None:
        header = dict(context.invocation_metadata()).get("authorization", "")
        self._tokens.check(bearer_token(header))


def _warm_pipeline(chosen: _Arguments) -> LocalPipeline:
    settings = PipelineSettings(engine=chosen.engine)
    models = [resolve_model(chosen.model)]
    return LocalPipeline(models, chosen.default_model, chosen.use_gpu, settings)


def _fail(context: RayServegRPCContext, error: DetectError) -> None:
    code, details, trailers = status_of(error)
    context.set_code(code)
    context.set_details(details)
    context.set_trailing_metadata(list(trailers))
