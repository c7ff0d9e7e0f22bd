/* The CANN calls whose answers torch_npu needs. build.py adds every other call as a weak symbol that succeeds.
 * Device memory is host memory and copies are real. Kernels are recorded and, but for one, do nothing. */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>

enum { OK = 0, NO_CONTEXT = 107002, OUT_OF_MEMORY = 207001, PAGE = 4096 };

static int setting(const char *name) { return atoi(getenv(name)); }

static long long nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void append(const char *path, const char *format, ...) {
    FILE *file = path && *path ? fopen(path, "a") : NULL;
    if (!file) return;
    va_list values;
    va_start(values, format);
    vfprintf(file, format, values);
    va_end(values);
    fclose(file);
}

static int record(const char *event, const char *subject, const char *detail) {
    append(getenv("STAND_IN_LOG"), "%s\t%s\t%s\n", event, subject, detail);
    return OK;
}

static int new_handle(void **handle) {
    *handle = calloc(8, sizeof(long long));
    return OK;
}
#define GIVES_HANDLE(call) int call(void **handle) { return new_handle(handle); }

/* Devices */

static __thread int selected = -1;
static int context_exists;

const char *aclrtGetSocName(void) { return getenv("STAND_IN_SOC"); }
const char *aclGetRecentErrMsg(void) { return ""; }
int aclrtGetDeviceCount(uint32_t *count) { *count = setting("STAND_IN_DEVICES"); return OK; }
int drvGetDevNum(uint32_t *count) { return aclrtGetDeviceCount(count); }
int aclrtSetDevice(int device) { selected = device; context_exists = 1; return OK; }
int aclrtGetDevice(int *device) { return selected < 0 ? NO_CONTEXT : (*device = selected, OK); }
int aclrtSetCurrentContext(void *context) { selected = selected < 0 ? 0 : selected; return OK; }
int aclrtGetPrimaryCtxState(int device, uint32_t *flags, int *active) { *active = context_exists; return OK; }
int aclGetCompileoptSize(int option) { return sizeof "disable"; }
int aclGetCompileopt(int option, char *text, size_t size) { snprintf(text, size, "disable"); return OK; }
GIVES_HANDLE(aclrtGetCurrentContext)

int aclGetDeviceCapability(uint32_t device, int which, int64_t *answer) {
    const int64_t cubes_vectors_cache[] = {setting("STAND_IN_CUBES"), 2 * setting("STAND_IN_CUBES"), 192 << 20};
    *answer = cubes_vectors_cache[which];
    return OK;
}

/* Memory: zero pages that cost nothing until they are written, after one page that holds the length. */

static int map(void **pointer, size_t bytes) {
    size_t *start = mmap(NULL, bytes + 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    *start = bytes + 2 * PAGE;
    *pointer = (char *)start + PAGE;
    return OK;
}

static int unmap(char *pointer) { return pointer ? munmap(pointer - PAGE, *(size_t *)(pointer - PAGE)) : OK; }
static int copy(void *to, size_t room, const void *from, size_t bytes) { memmove(to, from, bytes); return OK; }

#define SAME_AS(helper, call) extern __typeof__(helper) call __attribute__((alias(#helper)));
SAME_AS(map, aclrtMalloc)
SAME_AS(map, aclrtMallocAlign32)
SAME_AS(map, aclrtMallocHost)
SAME_AS(map, aclrtMallocHostWithCfg)
SAME_AS(unmap, aclrtFree)
SAME_AS(unmap, aclrtFreeHost)
SAME_AS(copy, aclrtMemcpy)
SAME_AS(copy, aclrtMemcpyAsync)
SAME_AS(copy, aclrtMemcpyAsyncWithCondition)
int aclrtGetMemInfo(int kind, size_t *available, size_t *total) { *available = *total = 64ULL << 30; return OK; }

/* Streams and events, on the host's clock */

GIVES_HANDLE(aclrtCreateStream)
GIVES_HANDLE(aclrtCreateStreamWithConfig)
GIVES_HANDLE(aclrtCreateEventWithFlag)
GIVES_HANDLE(aclrtCreateEventExWithFlag)
int aclrtRecordEvent(long long *event) { *event = nanoseconds(CLOCK_MONOTONIC); return OK; }
int aclrtEventElapsedTime(float *millis, long long *from, long long *to) { *millis = (*to - *from) / 1e6; return OK; }
int aclrtQueryEventStatus(void *event, int *complete) { *complete = 1; return OK; }

/* Graphs */

static int capture_is_on;
int aclmdlRICaptureBegin(void *stream) { capture_is_on = 1; return OK; }
int aclmdlRICaptureEnd(void *stream, void **graph) { capture_is_on = 0; *graph = &capture_is_on; return OK; }
int aclmdlRIExecuteAsync(void *graph) { return record("replay", "", ""); }

int aclmdlRICaptureGetInfo(void *stream, int *status, void **graph) {
    *status = capture_is_on;
    if (graph) *graph = &capture_is_on;
    return OK;
}

/* Kernels and the profiler. The stand-in msprof turns launches.tsv into the files that torch_npu parses. */

static char launches[4096];
static const long long EPOCH = 1700000000LL * 1000000000; /* so that times have as many digits as real ones */

int aclprofInit(const char *folder, size_t length) {
    int end = snprintf(launches, sizeof launches, "%.*s/PROF_000001_1_a", (int)length, folder);
    mkdir(launches, 0750);
    snprintf(launches + end, sizeof launches - end, "/host");
    mkdir(launches, 0750);
    /* torch_npu moves its own records to the kernels' clock with this pair of readings. */
    snprintf(launches + end, sizeof launches - end, "/host/start_info");
    long long raw = nanoseconds(CLOCK_MONOTONIC_RAW), wall = raw + EPOCH;
    append(launches, "{'collectionTimeBegin': '%lld.%03lld', 'clockMonotonicRaw': '%lld'}", wall / 1000, wall % 1000, raw);
    snprintf(launches + end, sizeof launches - end, "/launches.tsv");
    append(launches, "");
    return OK;
}

int aclprofFinalize(void) { *launches = 0; return OK; }

int launch(const char *kernel) {
    append(launches, "%s\t%lld\n", kernel, nanoseconds(CLOCK_MONOTONIC_RAW) + EPOCH);
    return record("kernel", kernel, "");
}

/* One kernel answers: all() is true. Models then take the branches that they take on a chip, such as plain causal
 * attention. A tensor's handle is its data, and the kernel's executor is its output. */
void *aclCreateTensor(void *shape, size_t dims, int dtype, void *strides, int64_t offset, int format, void *stored,
                      size_t stored_dims, void *data) {
    static char nothing;
    return data ? data : &nothing;
}

int aclnnAllGetWorkspaceSize(void *input, void *dims, char keep, char *output, size_t *bytes, char **executor) {
    *executor = output;
    return OK;
}

int aclnnAll(void *workspace, size_t bytes, char *output) { *output = 1; return launch(__func__); }

int aclrtBinaryLoadFromData(void *data, size_t bytes, void *options, void **binary) { return new_handle(binary); }
int aclrtBinaryGetFunction(void *binary, const char *name, char **function) { *function = strdup(name); return OK; }
SAME_AS(launch, aclrtLaunchKernelWithHostArgs)

/* triton-ascend 3.2 goes below ACL, to the runtime. A function's handle is the caller's own word of memory. */
int rtGetSocVersion(char *name, uint32_t room) { snprintf(name, room, "%s", aclrtGetSocName()); return OK; }
int rtGetAiCoreCount(uint32_t *count) { *count = setting("STAND_IN_CUBES"); return OK; }
int rtFunctionRegister(void *binary, char **function, const char *name) { *function = strdup(name); return OK; }
int rtKernelLaunch(char **function) { return launch(*function); }

char *mstxDomainCreateA(const char *name) { return strdup(name); }
void mstxDomainRangeEnd(const char *domain) { record("range_end", domain, ""); }

long mstxDomainRangeStartA(const char *domain, const char *message) {
    static long ranges;
    record("range_start", domain, message);
    return ++ranges;
}

/* HCCL. Ranks exchange nothing: each takes the others to hold what it holds. A group's handle is its size. */

int HcclCommInitRootInfo(int ranks, void *root, int rank, int **group) {
    new_handle((void **)group);
    **group = ranks;
    return OK;
}

int HcclCommInitRootInfoConfig(int ranks, void *root, int rank, void *config, int **group) {
    return HcclCommInitRootInfo(ranks, root, rank, group);
}

int HcclGetCommAsyncError(void *group, int *error) { *error = OK; return OK; }
int HcclAllReduce(void) { return record("collective", "HcclAllReduce", ""); }

int HcclAllGather(const char *own, char *all, uint64_t count, int type, const int *ranks) {
    const size_t bytes_by_type[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2}, bytes = count * bytes_by_type[type];
    for (int rank = 0; rank < *ranks; rank++) memmove(all + rank * bytes, own, bytes);
    return record("collective", "HcclAllGather", "");
}
