"""Builds compute pipelines, several at a time, and keeps the driver's binaries between runs."""

import os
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
_STAGE = vk.VK_SHADER_STAGE_COMPUTE_BIT


class Program(NamedTuple):
    """A shader, and the values of its specialisation constants."""

    source: str
    constants: tuple[int, ...]
    threads: int


class Pipelines:
    def __init__(self, queue: Queue, compiler: Glslang) -> None:
        self._queue, self._compiler = queue, compiler
        self._built: dict[Program, Handle] = {}
        self._guard = loops.LoopGuard(queue) if queue.adapter.limits_loops else None
        arguments = vk.VkPushConstantRange(_STAGE, 0, queue.adapter.push_bytes)
        sets = [validation.set_layout(queue)] if queue.adapter.validated else None
        info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=sets, pPushConstantRanges=[arguments])
        self.layout = queue.create("PipelineLayout", info)

    def __getitem__(self, program: Program) -> Handle:
        return self._built[program]

    def build(self, programs: Iterable[Program]) -> None:
        missing = [program for program in dict.fromkeys(programs) if program not in self._built]
        sources = list(dict.fromkeys(program.source for program in missing))
        with ThreadPoolExecutor(min(_MAX_WORKERS, os.cpu_count() or 1)) as workers:
            binaries = dict(zip(sources, workers.map(self._compiler.compile, sources), strict=True))
            pipelines = workers.map(lambda program: self._build(program, binaries[program.source]), missing)
            self._built.update(zip(missing, pipelines, strict=True))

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
            pNext=size if lanes else None,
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
