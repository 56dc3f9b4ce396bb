"""The options of commands that run an engine, or send their jobs to an upstream one."""

from dataclasses import dataclass, fields
from typing import Annotated, ClassVar, get_args

from typer import Option

from gpu_worker.engine.options import (
    CPU_LIMITS,
    GPU_LIMITS,
    BackendName,
    DtypeName,
    EngineOptions,
    KVDtypeName,
    ModelImpl,
    Quantization,
)
from gpu_worker.runtime.upstream.source import UpstreamConfig, keys_by_model
from jobs.model.bodies.conversation import Effort
from jobs.model.errors import ConfigurationError

CPU, (SMALL_GPU, *_, LARGE_GPU) = CPU_LIMITS, GPU_LIMITS.values()
UPSTREAM = "Upstream servers"
EFFORTS: dict[str, Effort] = {effort: effort for effort in get_args(Effort)}


@dataclass(frozen=True)
class InferenceOptions:
    title: ClassVar[str] = "Engine"

    device: Annotated[
        str, Option(help="The device to run on: auto, cpu, cpu:N (a NUMA node), cuda or cuda:N.")
    ] = EngineOptions.device
    backend: Annotated[
        BackendName, Option(help="The kernels to use. reference is plain torch, and slow.")
    ] = EngineOptions.backend
    model_impl: Annotated[
        ModelImpl,
        Option(help="transformers runs that library's code even where Headrace has its own."),
    ] = EngineOptions.model_impl
    dtype: Annotated[DtypeName, Option(help="The data type of the weights and the KV cache.")] = (
        EngineOptions.dtype
    )
    quantize: Annotated[
        Quantization,
        Option(
            help="Round the weights as they load, which saves memory and changes some answers. "
            "A quantised checkpoint needs no option."
        ),
    ] = EngineOptions.quantize
    kv_dtype: Annotated[
        KVDtypeName,
        Option(help="int8 nearly halves the KV cache's memory, and changes some answers."),
    ] = EngineOptions.kv_dtype
    tensor_parallel: Annotated[
        int, Option(min=1, max=64, help="Divide each model among this many GPUs, or CPU processes.")
    ] = EngineOptions.tensor_parallel
    max_loaded: Annotated[
        int | None,
        Option(
            min=1,
            help="Hold at most this many of the local models at once, and swap by the backlog.",
            show_default="all",
        ),
    ] = None
    prompt_lookup: Annotated[
        bool | None,
        Option(
            help="Speculative decoding with tokens proposed from the text so far.",
            show_default="CPU: on; GPU: off",
        ),
    ] = None
    draft_model: Annotated[
        str | None,
        Option(
            metavar="SOURCE", help="A smaller model of the same family, for speculative decoding."
        ),
    ] = None
    max_batch_size: Annotated[
        int | None,
        Option(
            min=1,
            max=4096,
            help="The most sequences in one step. It counts sequences, not jobs: "
            "a job with n=4 takes four. For an upstream server, the most requests in flight.",
            show_default=f"CPU: {CPU.sequences}; GPU: {SMALL_GPU.sequences} to "
            f"{LARGE_GPU.sequences}; upstream: {UpstreamConfig.max_in_flight}",
        ),
    ] = None
    max_batch_tokens: Annotated[
        int | None,
        Option(
            min=1,
            help="The most tokens computed in one step.",
            show_default=f"CPU: {CPU.tokens}; GPU: {SMALL_GPU.tokens} to {LARGE_GPU.tokens}",
        ),
    ] = None
    max_wait_ms: Annotated[
        float,
        Option(min=0, max=10_000, help="How long an idle engine gathers jobs before it starts."),
    ] = EngineOptions.max_wait_ms
    max_context: Annotated[
        int | None,
        Option(
            min=2,
            help="The most tokens in a prompt and its answer together.",
            show_default="the model's",
        ),
    ] = None
    kv_cache_mb: Annotated[
        int | None,
        Option(
            min=1,
            help="The size of the KV cache, in MiB.",
            show_default="CPU: a third of free memory; GPU: all that fits",
        ),
    ] = None
    gpu_memory_fraction: Annotated[
        float, Option(min=0.01, max=1, help="The share of a GPU's memory to use.")
    ] = EngineOptions.gpu_memory_fraction
    cuda_graphs: Annotated[bool, Option(help="Capture steps as CUDA graphs, and replay them.")] = (
        EngineOptions.cuda_graphs
    )
    default_max_tokens: Annotated[
        int | None,
        Option(
            min=1,
            help="The max_tokens of a job that sets none.",
            show_default="chat: all that fits; text: 16",
        ),
    ] = None
    default_truncate: Annotated[
        bool, Option(help="The truncate of an embedding, rerank or classify job that sets none.")
    ] = False
    image_urls: Annotated[
        bool, Option(help="Fetch the images that jobs name by a public http or https URL.")
    ] = False
    image_allow: Annotated[
        list[str] | None,
        Option(metavar="CIDR", help="Let --image-urls reach this private range. Repeatable."),
    ] = None
    reasoning_effort: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]EFFORT",
            help=f"The reasoning_effort of a job that sets none: {', '.join(EFFORTS)}. Repeatable.",
            show_default="the model's",
        ),
    ] = None
    upstream_key: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]KEY",
            help="The API key of an upstream server. Repeatable.",
            rich_help_panel=UPSTREAM,
        ),
    ] = None
    upstream_timeout: Annotated[
        float,
        Option(
            min=1,
            help="The seconds that an upstream server may take over one request.",
            rich_help_panel=UPSTREAM,
        ),
    ] = UpstreamConfig.timeout_seconds

    def __post_init__(self) -> None:
        if self.image_allow and not self.image_urls:
            raise ConfigurationError("--image-allow has no effect without --image-urls")

    def check_efforts(self, names: list[str]) -> None:
        given = [text.rpartition("=") for text in self.reasoning_effort or ()]
        owners = {name for name, _, effort in given if effort in EFFORTS and name in ("", *names)}
        if len(owners) < len(given):
            raise ConfigurationError(
                "Give --reasoning-effort at most once as EFFORT, and once for each model as "
                f"NAME=EFFORT. EFFORT is one of {', '.join(EFFORTS)}, and NAME is one of: "
                f"{', '.join(names)}"
            )

    def effort_of(self, model: str) -> Effort | None:
        """Return a model's default effort. `EFFORT` is for all, and `NAME=EFFORT` for one."""
        given = dict(text.rpartition("=")[::2] for text in self.reasoning_effort or ())
        return EFFORTS.get(given.get(model) or given.get("", ""))

    def upstream_configs(self, names: list[str], stall_seconds: float) -> dict[str, UpstreamConfig]:
        return {
            name: UpstreamConfig(
                key=key,
                max_in_flight=self.max_batch_size or UpstreamConfig.max_in_flight,
                timeout_seconds=self.upstream_timeout,
                stall_seconds=stall_seconds,
                default_max_tokens=self.default_max_tokens,
                reasoning_effort=self.effort_of(name),
            )
            for name, key in keys_by_model(self.upstream_key or (), names).items()
        }

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**{f.name: getattr(self, f.name) for f in fields(EngineOptions)})
