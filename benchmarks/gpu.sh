#!/usr/bin/env bash
# Every test and benchmark that needs an NVIDIA GPU, through CUDA, Vulkan and OpenCL.
#
# usage: gpu.sh [suite] [tests] [sanitizer] [first_use] [perplexity] [speed] [serving] [start] [splitting] [speculation] [copies] [onnx] [general] [models] [portable] [release]
# By default it runs every part. It needs the cuda, vulkan, opencl, serve and onnx extras, pytest-xdist, aiohttp,
# array-api-strict, expecttest, onnxruntime, onnxscript, torch and transformers. Logs and certificates go to $RESULTS,
# and 60 GB of model files with random weights to $MODELS. Without git's history, $RELEASE names a checkout of ec8ffd9.
set -uo pipefail
cd "$(dirname "$0")/.."
RESULTS=${RESULTS:-gpu-results} MODELS=${MODELS:-gpu-models} JOBS=${JOBS:-$(nproc)}
mkdir -p "$RESULTS/certificates" "$MODELS"
export PYTHONUNBUFFERED=1 OPENBLAS_NUM_THREADS=1

crosstie() { python3 -m crosstie "$@"; }

models() {
    for name in "$@"; do
        [ -e "$MODELS/$name.gguf" ] || python3 benchmarks/random_gguf.py "${name%-*}" "${name##*-}" "$MODELS/$name.gguf"
    done
}

part_suite() {
    local started=() failed=0
    for device in cuda vulkan opencl; do
        CROSSTIE_CUDA_STREAMS=2 crosstie conform --device $device -j $((JOBS / 3 + 1)) &
        started+=($!)
    done
    for process in "${started[@]}"; do wait "$process" || failed=1; done
    # The matrix's rates need the GPU to themselves.
    for device in cuda vulkan opencl; do
        CROSSTIE_CUDA_STREAMS=2 crosstie conform --device $device -k speed -j 1 --out "$RESULTS/certificates/$device.json" ||
            failed=1
    done
    return $failed
}

part_tests() {
    # The whole suite is a part of its own. Of the rest that is left out, some need the hub's weights, and some no GPU.
    CROSSTIE_REQUIRE_DEVICES=cuda,vulkan,opencl CROSSTIE_CUDA_STREAMS=2 CROSSTIE_THREADS=1 \
        python3 -m pytest -q -n "$JOBS" -m "" --tb=short -k "${TESTS:-cuda or vulkan or opencl or torch}" \
        --ignore tests/conformance --ignore tests/peers --ignore tests/plugins/generation/test_golden.py \
        --ignore-glob '*/test_real_*.py' --ignore-glob '*/test_without_a_gpu.py' --ignore-glob '*/test_opinfo.py' \
        --ignore tests/released --ignore tests/plugins/torch/test_examples.py --durations 10
}

part_sanitizer() {
    compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
        python3 -m crosstie conform --device cuda --quick --in-process --no-shrink
}

part_first_use() {
    # The benchmarks skip the first-use check. Here it meets real models' shapes, and must warn of nothing.
    local cache warnings="$RESULTS/warnings.txt" failed=0
    cache=$(mktemp -d)
    : >"$warnings"
    for model in llama-8b-Q4_K_M qwen35-9b-Q4_K qwen3moe-30b-Q4_K_M; do
        models $model
        for options in "cuda" "cuda --kv Q8_0 --parallel 64 --ctx 2048" "vulkan" "opencl"; do
            CROSSTIE_CACHE=$cache crosstie bench "$MODELS/$model.gguf" -r 1 --device $options 2>>"$warnings" || failed=1
        done
    done
    rm -r "$cache"
    ! grep -E '^(warning|error)' "$warnings" && return $failed
}

part_perplexity() { python3 benchmarks/trained_perplexity.py cuda vulkan opencl; }

part_speed() {
    python3 benchmarks/gpu_speed.py "$MODELS" --warm && python3 benchmarks/gpu_speed.py "$MODELS" --out "$RESULTS/speed.json"
}

part_serving() {
    models llama-8b-Q4_K_M
    local model="$MODELS/llama-8b-Q4_K_M.gguf" address=http://127.0.0.1:${PORT:-8321} server failed=0
    for options in "" --throughput; do
        python3 -m crosstie serve "$model" --device cuda --no-check --parallel 64 --ctx 2048 \
            --port "${address##*:}" $options 2>/dev/null &
        server=$!
        until python3 -c "import urllib.request as r; r.urlopen('$address/health')" 2>/dev/null; do
            kill -0 $server || return
            sleep 1
        done
        python3 benchmarks/serving_load.py "$address/v1" 65 65 300 64 >/dev/null || failed=1 # To compile each batch size.
        python3 benchmarks/serving_load.py "$address/v1" 64 192 || failed=1
        kill $server
        wait $server
    done
    python3 benchmarks/paging.py "$model" --device cuda --streams 63 --prompt 8192 && return $failed
}

part_start() {
    models llama-8b-Q4_0
    local cache TIMEFORMAT="%R s to the first token" model="$MODELS/llama-8b-Q4_0.gguf"
    cache=$(mktemp -d)
    for state in cold warm; do
        echo "$state caches"
        time CROSSTIE_CACHE=$cache crosstie run "$model" --device cuda --ids 1,2,3,4,5,6,7,8 -n 1 || return
    done
    rm -r "$cache"
    crosstie run "$model" --device cuda --ids 1 -n 129 --no-check --json | sed 's/.*"stats"/stats/'
}

part_splitting() {
    models llama-135m-Q8_0 llama-1b-Q4_0 llama-8b-Q8_0
    CROSSTIE_CHECK=0 python3 benchmarks/splitting.py "$MODELS"
}

part_speculation() {
    models qwen35-9b-mtp-Q4_K qwen35-0.8b-Q8_0
    CROSSTIE_CHECK=0 python3 benchmarks/speculation.py steps "$MODELS/qwen35-9b-mtp-Q4_K.gguf" --device cuda &&
        CROSSTIE_CHECK=0 python3 benchmarks/speculation.py snapshots "$MODELS/qwen35-0.8b-Q8_0.gguf" --device cuda
}

part_copies() { python3 benchmarks/copies.py cuda; }

part_onnx() {
    local failed=0
    for device in cuda vulkan opencl; do crosstie conform --device $device --onnx -j "$JOBS" || failed=1; done
    return $failed
}

part_general() { python3 benchmarks/general_speed.py cuda vulkan opencl; }

part_models() {
    python3 benchmarks/torch_models.py cuda eager inductor crosstie && python3 benchmarks/first_call.py cuda inductor crosstie
}

part_portable() {
    models llama-8b-Q4_K_M
    python3 benchmarks/onnx_speed.py vulkan opencl --peer cuda --only resnet50 bert vit whisper --folder "$MODELS" || return
    # A prompt as a GPU without matrix hardware runs it.
    for device in vulkan opencl; do
        crosstie bench "$MODELS/llama-8b-Q4_K_M.gguf" --device $device -n 0 --no-check \
            --disable kernel:matrix --disable kernel:tensor_tiles || return
    done
}

part_release() {
    local other=${RELEASE:-$MODELS/release} model
    [ -e "$other" ] || { mkdir "$other" && git archive ec8ffd9 | tar -x -C "$other"; } || return
    for row in cuda:llama-{8b-{Q4_0,Q4_K,Q4_K_M,Q8_0},1b-{F16,Q4_0},135m-Q8_0} cuda:qwen35-{9b-Q4_K,0.8b-Q8_0} \
        {vulkan,opencl}:llama-8b-{Q4_0,Q4_K,Q4_K_M} vulkan:qwen35-9b-Q4_K; do
        model=${row#*:}
        models "$model"
        python3 benchmarks/two_commits.py "$other" "$MODELS/$model.gguf" "${row%:*}" || return
    done
    model=$MODELS/llama-8b-Q4_K.gguf
    python3 benchmarks/two_commits.py "$other" "$model" cuda --depth 8192 --prompt 0 &&
        python3 benchmarks/two_commits.py "$other" "$model" cuda --prompt 5120 --tokens 0
}

[ $# -gt 0 ] || set -- suite tests sanitizer first_use perplexity speed serving start splitting speculation copies onnx general models portable release
for part in "$@"; do
    declare -F "part_$part" >/dev/null || { sed -n '4s/^# //p' benchmarks/gpu.sh >&2; exit 2; }
done
status=0
for part in "$@"; do
    began=$SECONDS outcome=passed
    "part_$part" 2>&1 | tee "$RESULTS/$part.log" || { status=1; outcome=FAILED; }
    echo "== $part $outcome in $((SECONDS - began)) s"
done
exit $status
