"""The settings themselves. The documentation and `.env.example` are generated from this model."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from sot_env.environment import read_environment
from sot_env.values import (
    Backend,
    Count,
    Flag,
    Folder,
    GraphIdList,
    GraphIds,
    OptionalFolder,
    PositiveCount,
    ReportList,
    Reports,
    SpecializedSizes,
)
from sot_env.variables import AlsoRead, variables_of

# For each platform: the variable that names the user's cache folder, and the folder when that is not set.
_CACHE_HOMES = {"win32": ("LOCALAPPDATA", "~/AppData/Local"), "darwin": ("XDG_CACHE_HOME", "~/Library/Caches")}


def _user_cache_folder() -> Path:
    variable, usual = _CACHE_HOMES.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.environ.get(variable) or usual, "sot")


class Settings(BaseSettings):
    """Everything about sot that can be configured. The field `name` is the variable `SOT_NAME`."""

    model_config = SettingsConfigDict(frozen=True, env_prefix="SOT_")

    disable: Flag = Field(default=False, description="Run everything eagerly.")
    backend: Backend = Field(
        default="native",
        description="What runs a graph: machine code, Paddle's ops one by one, or Paddle's static executor.",
    )
    strict_mode: Annotated[Flag, AlsoRead("STRICT_MODE")] = Field(
        default=False, description="Fallbacks and internal errors raise. Graph breaks are still allowed."
    )
    min_graph_size: Annotated[Count, AlsoRead("MIN_GRAPH_SIZE")] = Field(
        default=0, description="Graphs with fewer ops than this skip the backend."
    )
    allow_dynamic_shape: Flag = Field(default=True, description="Sizes and numbers may become symbolic.")
    enable_0_size_fallback: Flag = Field(
        default=True,
        description="With dynamic shapes on, a call with an input that has a dimension of 0 runs eagerly, "
        "while other sizes stay compiled. If false, it is compiled too.",
    )
    specialized_dim_numbers: SpecializedSizes = Field(
        default="0", description="The sizes that never become symbolic: none, 0, or both 0 and 1."
    )
    max_cache_size: PositiveCount = Field(
        default=20,
        description="Translations kept for one function or layer. When the cache is full its entries still hit, "
        "and misses run eagerly after one warning.",
    )
    unsafe_cache_fastpath: Flag = Field(
        default=False,
        description="After 32 hits in a row, skip all guards but those that memory safety needs. "
        "Results are wrong if anything that was guarded then changes.",
    )
    enable_strict_guard_check: Flag = Field(
        default=False, description="On every call, check the guards' C evaluator against a Python reference."
    )
    enable_compile_time_limit: Flag = Field(
        default=True,
        description="Stop translating a code object after 40 s of processor time, and everything after 15 min.",
    )
    log_level: Count = Field(
        default=0,
        description="1 logs each break and fallback, and the cause of each translation. "
        "Higher levels add graphs, guards and generated code.",
    )
    collect_info: ReportList = Field(default=Reports(), description="The reports to collect.")
    serialize_info: Flag = Field(default=False, description="Write the collected reports as JSON.")
    ce_debug_mode: Flag = Field(
        default=False, description="Turn on serialize_info, and collect breakgraph_reason and subgraph_info."
    )
    force_fallback_sir_ids: GraphIdList = Field(
        default=GraphIds(), description="The numbers of graphs that skip the backend, for bisecting a fault."
    )
    export: OptionalFolder = Field(default=None, description="A folder that receives each graph as a runnable script.")
    cache_dir: Folder = Field(
        default_factory=_user_cache_folder,
        description="Where compiled code is kept, shared between processes. "
        "The default is the folder sot in the user's cache folder.",
    )
    background_compile: Flag = Field(
        default=False,
        description="No call waits for the compiler: a graph is replayed until another process has compiled it, "
        "so rounding may differ from run to run.",
    )

    def model_post_init(self, context: object, /) -> None:
        """Apply what `ce_debug_mode` implies, so that no reader has to know of it."""
        if self.ce_debug_mode:
            reports = Reports.parse({"breakgraph_reason": (), "subgraph_info": (), **self.collect_info})
            self.__dict__.update(serialize_info=True, collect_info=reports)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,  # noqa: ARG003
        dotenv_settings: PydanticBaseSettingsSource,  # noqa: ARG003
        file_secret_settings: PydanticBaseSettingsSource,  # noqa: ARG003
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Replace the stock sources, which know one encoding and forget where a value came from."""
        return init_settings, InitSettingsSource(settings_cls, read_environment(variables_of(settings_cls)).values)
