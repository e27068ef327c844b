"""Builds compute pipelines, several at a time, and keeps the driver's binaries between runs."""

import os
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import vulkan as vk

from crosstie.backends import cache
from crosstie.backends.vulkan import loops, validation
from crosstie.backends.vulkan.api import NULL, Handle, ffi, lib
from crosstie.backends.vulkan.glslang import Glslang
from crosstie.backends.vulkan.queue import Queue

_MAX_WORKERS = 8
MAX_KEPT = 512
"""Pipelines that are kept though no executable uses them."""
_STAGE = vk.VK_SHADER_STAGE_COMPUTE_BIT


class Program(NamedTuple):
    """A shader, and the values of its specialisation constants."""

    source: str
    constants: tuple[int, ...]
    threads: int


class Pipeline:
    """It is destroyed once it has been dropped and the queue has done with it."""

    def __init__(self, queue: Queue, handle: Handle) -> None:
        self.handle = handle
        weakref.finalize(self, queue.release, lambda: queue.destroy("Pipeline", handle)).atexit = False


class Pipelines:
    def __init__(self, queue: Queue, compiler: Glslang) -> None:
        self._queue, self._compiler = queue, compiler
        self._built = cache.Recent[Program, Pipeline](MAX_KEPT)
        self._guard = loops.LoopGuard(queue) if queue.adapter.lavapipe else None
        arguments = vk.VkPushConstantRange(_STAGE, 0, queue.adapter.push_bytes)
        sets = [validation.set_layout(queue)] if queue.adapter.validated else None
        info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=sets, pPushConstantRanges=[arguments])
        self.layout = queue.create("PipelineLayout", info)

    def build(self, programs: Iterable[Program]) -> dict[Program, Pipeline]:
        wanted = {program: self._built.get(program) for program in programs}
        found = {program: pipeline for program, pipeline in wanted.items() if pipeline}
        missing = [program for program in wanted if program not in found]
        sources = list(dict.fromkeys(program.source for program in missing))
        with ThreadPoolExecutor(min(_MAX_WORKERS, os.cpu_count() or 1)) as workers:
            binaries = dict(zip(sources, workers.map(self._compiler.compile, sources), strict=True))
            pipelines = workers.map(lambda program: self._build(program, binaries[program.source]), missing)
            for program, handle in zip(missing, pipelines, strict=True):
                found[program] = self._built.put(program, Pipeline(self._queue, handle))
        return found

    def _build(self, program: Program, binary: bytes) -> Handle:
        # A cache of its own for each pipeline means that processes never overwrite each other's work.
        queue, adapter = self._queue, self._queue.adapter
        key = f"{adapter.identity} {adapter.subgroup_size} {self._compiler.version} {program}"
        stored = cache.lookup("vulkan", key) or b""
        seed = vk.VkPipelineCacheCreateInfo(initialDataSize=len(stored), pInitialData=ffi.from_buffer(stored))
        module = queue.create("ShaderModule", vk.VkShaderModuleCreateInfo(codeSize=len(binary), pCode=binary))
        driver_cache = queue.create("PipelineCache", seed)
        try:
            pipeline = self._create(program, module, driver_cache)
            if not stored:
                cache.store("vulkan", key, self._contents(driver_cache))
            return pipeline
        finally:
            queue.destroy("PipelineCache", driver_cache)
            queue.destroy("ShaderModule", module)

    def _create(self, program: Program, module: Handle, driver_cache: Handle) -> Handle:
        by_id = dict(enumerate(program.constants)) | (self._guard.constants if self._guard else {})
        values = ffi.new("int32_t[]", list(by_id.values()))
        entries = [vk.VkSpecializationMapEntry(each, 4 * place, 4) for place, each in enumerate(by_id)]
        constants = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=4 * len(values), pData=values)
        lanes = self._queue.adapter.subgroup_size
        whole_subgroups = lanes and program.threads % lanes == 0
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=lanes)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=size if lanes and self._queue.adapter.chooses_subgroup_size else None,
            flags=lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if whole_subgroups else 0,
            stage=_STAGE,
            module=module,
            pName="main",
            pSpecializationInfo=constants,
        )
        info, made = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout), ffi.new("VkPipeline*")
        self._queue.call("vkCreateComputePipelines", self._queue.device, driver_cache, 1, info, NULL, made)
        return made[0]

    def _contents(self, driver_cache: Handle) -> bytes:
        size = ffi.new("size_t*")
        self._queue.call("vkGetPipelineCacheData", self._queue.device, driver_cache, size, NULL)
        data = ffi.new("char[]", size[0])
        self._queue.call("vkGetPipelineCacheData", self._queue.device, driver_cache, size, data)
        return bytes(ffi.buffer(data, size[0]))
