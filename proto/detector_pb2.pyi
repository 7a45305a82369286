from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PixelFormat(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PIXEL_FORMAT_UNSPECIFIED: _ClassVar[PixelFormat]
    PIXEL_FORMAT_RGB: _ClassVar[PixelFormat]
    PIXEL_FORMAT_BGR: _ClassVar[PixelFormat]
    PIXEL_FORMAT_GREY: _ClassVar[PixelFormat]
    PIXEL_FORMAT_NV12: _ClassVar[PixelFormat]

class NmsMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NMS_MODE_UNSPECIFIED: _ClassVar[NmsMode]
    NMS_MODE_PER_CLASS: _ClassVar[NmsMode]
    NMS_MODE_BEST_CLASS: _ClassVar[NmsMode]
    NMS_MODE_AGNOSTIC: _ClassVar[NmsMode]
    NMS_MODE_WEIGHTED: _ClassVar[NmsMode]
PIXEL_FORMAT_UNSPECIFIED: PixelFormat
PIXEL_FORMAT_RGB: PixelFormat
PIXEL_FORMAT_BGR: PixelFormat
PIXEL_FORMAT_GREY: PixelFormat
PIXEL_FORMAT_NV12: PixelFormat
NMS_MODE_UNSPECIFIED: NmsMode
NMS_MODE_PER_CLASS: NmsMode
NMS_MODE_BEST_CLASS: NmsMode
NMS_MODE_AGNOSTIC: NmsMode
NMS_MODE_WEIGHTED: NmsMode

class DetectRequest(_message.Message):
    __slots__ = ("id", "model", "images", "options", "timeout_ms", "packed")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    id: str
    model: str
    images: _containers.RepeatedCompositeFieldContainer[Image]
    options: Options
    timeout_ms: int
    packed: bool
    def __init__(self, id: _Optional[str] = ..., model: _Optional[str] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., options: _Optional[_Union[Options, _Mapping]] = ..., timeout_ms: _Optional[int] = ..., packed: _Optional[bool] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("id", "encoded", "raw", "options")
    ID_FIELD_NUMBER: _ClassVar[int]
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    id: str
    encoded: bytes
    raw: RawPixels
    options: Options
    def __init__(self, id: _Optional[str] = ..., encoded: _Optional[bytes] = ..., raw: _Optional[_Union[RawPixels, _Mapping]] = ..., options: _Optional[_Union[Options, _Mapping]] = ...) -> None: ...

class RawPixels(_message.Message):
    __slots__ = ("data", "width", "height", "format")
    DATA_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    width: int
    height: int
    format: PixelFormat
    def __init__(self, data: _Optional[bytes] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., format: _Optional[_Union[PixelFormat, str]] = ...) -> None: ...

class Options(_message.Message):
    __slots__ = ("min_score", "max_detections", "iou_threshold", "labels", "nms", "force_suppress", "nms_topk", "label_min_scores", "flip_horizontal", "flip_vertical", "regions", "tiles", "allow_partial", "zones", "ignore")
    MIN_SCORE_FIELD_NUMBER: _ClassVar[int]
    MAX_DETECTIONS_FIELD_NUMBER: _ClassVar[int]
    IOU_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    NMS_FIELD_NUMBER: _ClassVar[int]
    FORCE_SUPPRESS_FIELD_NUMBER: _ClassVar[int]
    NMS_TOPK_FIELD_NUMBER: _ClassVar[int]
    LABEL_MIN_SCORES_FIELD_NUMBER: _ClassVar[int]
    FLIP_HORIZONTAL_FIELD_NUMBER: _ClassVar[int]
    FLIP_VERTICAL_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    ALLOW_PARTIAL_FIELD_NUMBER: _ClassVar[int]
    ZONES_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FIELD_NUMBER: _ClassVar[int]
    min_score: float
    max_detections: int
    iou_threshold: float
    labels: LabelList
    nms: NmsMode
    force_suppress: bool
    nms_topk: int
    label_min_scores: LabelScores
    flip_horizontal: bool
    flip_vertical: bool
    regions: RegionList
    tiles: Tiles
    allow_partial: bool
    zones: ZoneList
    ignore: PolygonList
    def __init__(self, min_score: _Optional[float] = ..., max_detections: _Optional[int] = ..., iou_threshold: _Optional[float] = ..., labels: _Optional[_Union[LabelList, _Mapping]] = ..., nms: _Optional[_Union[NmsMode, str]] = ..., force_suppress: _Optional[bool] = ..., nms_topk: _Optional[int] = ..., label_min_scores: _Optional[_Union[LabelScores, _Mapping]] = ..., flip_horizontal: _Optional[bool] = ..., flip_vertical: _Optional[bool] = ..., regions: _Optional[_Union[RegionList, _Mapping]] = ..., tiles: _Optional[_Union[Tiles, _Mapping]] = ..., allow_partial: _Optional[bool] = ..., zones: _Optional[_Union[ZoneList, _Mapping]] = ..., ignore: _Optional[_Union[PolygonList, _Mapping]] = ...) -> None: ...

class LabelList(_message.Message):
    __slots__ = ("labels",)
    LABELS_FIELD_NUMBER: _ClassVar[int]
    labels: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, labels: _Optional[_Iterable[str]] = ...) -> None: ...

class LabelScores(_message.Message):
    __slots__ = ("scores",)
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SCORES_FIELD_NUMBER: _ClassVar[int]
    scores: _containers.ScalarMap[str, float]
    def __init__(self, scores: _Optional[_Mapping[str, float]] = ...) -> None: ...

class RegionList(_message.Message):
    __slots__ = ("regions",)
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    regions: _containers.RepeatedCompositeFieldContainer[Region]
    def __init__(self, regions: _Optional[_Iterable[_Union[Region, _Mapping]]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("name", "box")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    name: str
    box: Box
    def __init__(self, name: _Optional[str] = ..., box: _Optional[_Union[Box, _Mapping]] = ...) -> None: ...

class ZoneList(_message.Message):
    __slots__ = ("zones",)
    ZONES_FIELD_NUMBER: _ClassVar[int]
    zones: _containers.RepeatedCompositeFieldContainer[Zone]
    def __init__(self, zones: _Optional[_Iterable[_Union[Zone, _Mapping]]] = ...) -> None: ...

class Zone(_message.Message):
    __slots__ = ("name", "polygon")
    NAME_FIELD_NUMBER: _ClassVar[int]
    POLYGON_FIELD_NUMBER: _ClassVar[int]
    name: str
    polygon: Polygon
    def __init__(self, name: _Optional[str] = ..., polygon: _Optional[_Union[Polygon, _Mapping]] = ...) -> None: ...

class PolygonList(_message.Message):
    __slots__ = ("polygons",)
    POLYGONS_FIELD_NUMBER: _ClassVar[int]
    polygons: _containers.RepeatedCompositeFieldContainer[Polygon]
    def __init__(self, polygons: _Optional[_Iterable[_Union[Polygon, _Mapping]]] = ...) -> None: ...

class Polygon(_message.Message):
    __slots__ = ("points",)
    POINTS_FIELD_NUMBER: _ClassVar[int]
    points: _containers.RepeatedCompositeFieldContainer[Point]
    def __init__(self, points: _Optional[_Iterable[_Union[Point, _Mapping]]] = ...) -> None: ...

class Tiles(_message.Message):
    __slots__ = ("rows", "columns", "overlap")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_FIELD_NUMBER: _ClassVar[int]
    rows: int
    columns: int
    overlap: float
    def __init__(self, rows: _Optional[int] = ..., columns: _Optional[int] = ..., overlap: _Optional[float] = ...) -> None: ...

class DetectResponse(_message.Message):
    __slots__ = ("id", "model", "model_version", "results", "error", "timing", "packed")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    id: str
    model: str
    model_version: str
    results: _containers.RepeatedCompositeFieldContainer[Result]
    error: Error
    timing: Timing
    packed: PackedResults
    def __init__(self, id: _Optional[str] = ..., model: _Optional[str] = ..., model_version: _Optional[str] = ..., results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., packed: _Optional[_Union[PackedResults, _Mapping]] = ...) -> None: ...

class PackedResults(_message.Message):
    __slots__ = ("sizes", "offsets", "rows", "keypoints", "classes", "errors", "partial", "places", "row_places")
    class ErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Error
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...
    SIZES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    KEYPOINTS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    ROW_PLACES_FIELD_NUMBER: _ClassVar[int]
    sizes: bytes
    offsets: bytes
    rows: bytes
    keypoints: int
    classes: bytes
    errors: _containers.MessageMap[int, Error]
    partial: _containers.RepeatedScalarFieldContainer[int]
    places: _containers.RepeatedCompositeFieldContainer[Detection]
    row_places: bytes
    def __init__(self, sizes: _Optional[bytes] = ..., offsets: _Optional[bytes] = ..., rows: _Optional[bytes] = ..., keypoints: _Optional[int] = ..., classes: _Optional[bytes] = ..., errors: _Optional[_Mapping[int, Error]] = ..., partial: _Optional[_Iterable[int]] = ..., places: _Optional[_Iterable[_Union[Detection, _Mapping]]] = ..., row_places: _Optional[bytes] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("intake_ms", "queue_ms", "decode_ms", "network_ms", "total_ms")
    INTAKE_MS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_MS_FIELD_NUMBER: _ClassVar[int]
    DECODE_MS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_MS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_MS_FIELD_NUMBER: _ClassVar[int]
    intake_ms: float
    queue_ms: float
    decode_ms: float
    network_ms: float
    total_ms: float
    def __init__(self, intake_ms: _Optional[float] = ..., queue_ms: _Optional[float] = ..., decode_ms: _Optional[float] = ..., network_ms: _Optional[float] = ..., total_ms: _Optional[float] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("id", "width", "height", "detections", "error", "partial")
    ID_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    DETECTIONS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    id: str
    width: int
    height: int
    detections: DetectionList
    error: Error
    partial: bool
    def __init__(self, id: _Optional[str] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., detections: _Optional[_Union[DetectionList, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., partial: _Optional[bool] = ...) -> None: ...

class DetectionList(_message.Message):
    __slots__ = ("detections",)
    DETECTIONS_FIELD_NUMBER: _ClassVar[int]
    detections: _containers.RepeatedCompositeFieldContainer[Detection]
    def __init__(self, detections: _Optional[_Iterable[_Union[Detection, _Mapping]]] = ...) -> None: ...

class Detection(_message.Message):
    __slots__ = ("label", "class_id", "score", "box", "region", "keypoints", "zones")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    CLASS_ID_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    KEYPOINTS_FIELD_NUMBER: _ClassVar[int]
    ZONES_FIELD_NUMBER: _ClassVar[int]
    label: str
    class_id: int
    score: float
    box: Box
    region: str
    keypoints: _containers.RepeatedCompositeFieldContainer[Point]
    zones: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, label: _Optional[str] = ..., class_id: _Optional[int] = ..., score: _Optional[float] = ..., box: _Optional[_Union[Box, _Mapping]] = ..., region: _Optional[str] = ..., keypoints: _Optional[_Iterable[_Union[Point, _Mapping]]] = ..., zones: _Optional[_Iterable[str]] = ...) -> None: ...

class Point(_message.Message):
    __slots__ = ("x", "y")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    x: float
    y: float
    def __init__(self, x: _Optional[float] = ..., y: _Optional[float] = ...) -> None: ...

class Box(_message.Message):
    __slots__ = ("x1", "y1", "x2", "y2")
    X1_FIELD_NUMBER: _ClassVar[int]
    Y1_FIELD_NUMBER: _ClassVar[int]
    X2_FIELD_NUMBER: _ClassVar[int]
    Y2_FIELD_NUMBER: _ClassVar[int]
    x1: float
    y1: float
    x2: float
    y2: float
    def __init__(self, x1: _Optional[float] = ..., y1: _Optional[float] = ..., x2: _Optional[float] = ..., y2: _Optional[float] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "retryable")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RETRYABLE_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    retryable: bool
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ..., retryable: _Optional[bool] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models", "default_model", "device", "limits", "server_version", "load_failures")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_MODEL_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SERVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    LOAD_FAILURES_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    default_model: str
    device: str
    limits: Limits
    server_version: str
    load_failures: _containers.RepeatedCompositeFieldContainer[LoadFailure]
    def __init__(self, models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., default_model: _Optional[str] = ..., device: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., server_version: _Optional[str] = ..., load_failures: _Optional[_Iterable[_Union[LoadFailure, _Mapping]]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "version", "labels", "class_ids", "input_width", "input_height", "defaults", "engine", "precision", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    CLASS_IDS_FIELD_NUMBER: _ClassVar[int]
    INPUT_WIDTH_FIELD_NUMBER: _ClassVar[int]
    INPUT_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    labels: _containers.RepeatedScalarFieldContainer[str]
    class_ids: _containers.RepeatedScalarFieldContainer[int]
    input_width: int
    input_height: int
    defaults: Options
    engine: str
    precision: str
    digest: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., labels: _Optional[_Iterable[str]] = ..., class_ids: _Optional[_Iterable[int]] = ..., input_width: _Optional[int] = ..., input_height: _Optional[int] = ..., defaults: _Optional[_Union[Options, _Mapping]] = ..., engine: _Optional[str] = ..., precision: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class LoadFailure(_message.Message):
    __slots__ = ("model", "message")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    model: str
    message: str
    def __init__(self, model: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_image_bytes", "max_request_bytes", "max_request_images", "max_pixels", "max_detections", "max_crops", "max_jpeg_segments", "max_jpeg_scans", "max_queued_images", "max_queued_bytes", "max_reply_bytes")
    MAX_IMAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_IMAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_DETECTIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_CROPS_FIELD_NUMBER: _ClassVar[int]
    MAX_JPEG_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    MAX_JPEG_SCANS_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_IMAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    max_image_bytes: int
    max_request_bytes: int
    max_request_images: int
    max_pixels: int
    max_detections: int
    max_crops: int
    max_jpeg_segments: int
    max_jpeg_scans: int
    max_queued_images: int
    max_queued_bytes: int
    max_reply_bytes: int
    def __init__(self, max_image_bytes: _Optional[int] = ..., max_request_bytes: _Optional[int] = ..., max_request_images: _Optional[int] = ..., max_pixels: _Optional[int] = ..., max_detections: _Optional[int] = ..., max_crops: _Optional[int] = ..., max_jpeg_segments: _Optional[int] = ..., max_jpeg_scans: _Optional[int] = ..., max_queued_images: _Optional[int] = ..., max_queued_bytes: _Optional[int] = ..., max_reply_bytes: _Optional[int] = ...) -> None: ...
