/* As much of CANN's runtime header as triton-ascend's launchers need in order to build. */
#pragma once
#include <stdint.h>
#include <profiling/aprof_pub.h>

enum { MSPROF_GE_TASK_TYPE_AIV = 1, MSPROF_GE_TASK_TYPE_MIX_AIC, MSPROF_GE_TASK_TYPE_MIX_AIV };
enum { RT_ERROR_NONE, RT_DEV_BINARY_MAGIC_ELF, RT_DEV_BINARY_MAGIC_ELF_AIVEC, RT_MEMORY_HBM, RT_MEMORY_HOST };
enum rtMemcpyKind_t { RT_MEMCPY_HOST_TO_DEVICE, RT_MEMCPY_DEVICE_TO_HOST };
enum rtLimitType_t {
    RT_LIMIT_TYPE_LOW_POWER_TIMEOUT,
    RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE,
    RT_LIMIT_TYPE_SIMT_DVG_WARP_STACK_SIZE,
    RT_LIMIT_TYPE_STACK_SIZE
};
typedef int rtError_t;
typedef void *rtStream_t;
struct rtDevBinary_t { uint32_t magic, version; const void *data; uint64_t length; };

extern "C" {
rtError_t rtDevBinaryRegister(...), rtDeviceSetLimit(...), rtFree(...), rtFreeHost(...), rtFunctionRegister(...),
    rtGetAiCoreCount(...), rtGetC2cCtrlAddr(...), rtGetSocVersion(...), rtKernelLaunch(...), rtMalloc(...),
    rtMallocHost(...), rtMemcpy(...), rtSetDevice(...), rtStreamCreate(...), rtStreamDestroy(...),
    rtStreamSynchronize(...);
}
