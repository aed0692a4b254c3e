/* Devices, contexts, errors and the log. Devices 0 and 1 are sm_90 and can be peers; device 2 is sm_80. */
#include "double.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>

struct CUctx_st contexts[DEVICES] = {{0, 90}, {1, 90}, {2, 80}};
_Thread_local CUcontext current;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE* log_file;
static bool is_initialised;

void note(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(log_file, format, arguments);
    va_end(arguments);
}

_Noreturn void die(const char* why) {
    fprintf(stderr, "driver double: %s\n", why);
    abort();
}

CUresult refuse(CUresult status, const char* condition) {
    note(", \"refused\": \"%s\"", condition);
    return status;
}

CUresult enter(const char* function, bool needs_context) {
    pthread_mutex_lock(&lock);
    if (!log_file && !(log_file = fopen(getenv("DOUBLE_LOG") ?: "/dev/null", "a"))) die("cannot open the log");
    const size_t length = strcspn(function, "_"); /* without the version */
    note("{\"call\": \"%.*s\"", (int)length, function);
    const char* failing = getenv("DOUBLE_FAIL") ?: "";
    REQUIRE(strlen(failing) != length || strncmp(failing, function, length), UNKNOWN);
    REQUIRE(is_initialised || !strcmp(function, "cuInit"), NOT_INITIALIZED);
    REQUIRE(current || !needs_context, INVALID_CONTEXT);
    return needs_context ? current->failure : CUDA_SUCCESS;
}

void leave(CUresult* entered) {
    note("}\n");
    fflush(log_file);
    pthread_mutex_unlock(&lock);
}

/* NVRTC calls this, and crashes if it is missing. */
CUresult cuGetExportTable(const void** table, const CUuuid* id) { return CUDA_ERROR_NOT_SUPPORTED; }

/* A function has the version that cuda.h names, and perhaps NAME_before_12030. None is newer than the driver. */
CUresult cuGetProcAddress(const char* name, void** found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* result) {
    void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    const char* suffixes[] = {"_before_12030", "", "_v2", "_v3"};
    *found = NULL;
    for (int k = version >= 12030; k < 4 && !*found && version <= driver_version(); ++k) {
        char symbol[128];
        snprintf(symbol, sizeof symbol, "%s%s", name, suffixes[k]);
        *found = dlsym(self, symbol);
    }
    if (result) *result = *found ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
    *text = "refused by the driver double";
    return CUDA_SUCCESS;
}

int driver_version(void) { return getenv("DOUBLE_VERSION") ? atoi(getenv("DOUBLE_VERSION")) : CUDA_VERSION; }

CUresult cuDriverGetVersion(int* version) {
    *version = driver_version();
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    ANYWHERE;
    REQUIRE(!flags, INVALID_VALUE);
    for (int device = 0, old = atoi(getenv("DOUBLE_OLD_DEVICES") ?: "0"); device < old; ++device)
        contexts[device].arch = 61;
    is_initialised = true;
    return CUDA_SUCCESS;
}

#define ON_DEVICE(device) \
    ANYWHERE;             \
    REQUIRE(device >= 0 && device < DEVICES, INVALID_DEVICE)

CUresult cuDeviceGetCount(int* count) {
    ANYWHERE;
    *count = DEVICES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    ON_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
    ON_DEVICE(device);
    snprintf(name, size, "Driver double, not a GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
    ON_DEVICE(device);
    memset(uuid, device, sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
    ON_DEVICE(device);
    snprintf(id, size, "0000:%02x:00.0", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    ON_DEVICE(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = contexts[device].arch / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = contexts[device].arch % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = MULTIPROCESSORS; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = SHARED_AT_MOST; break;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = 1; break;
    default: return refuse(CUDA_ERROR_INVALID_VALUE, "an attribute that the double has");
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
    ON_DEVICE(device);
    *can = device + peer == 1;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    ON_DEVICE(device);
    *context = &contexts[device];
    if (!contexts[device].is_retained) contexts[device].null_stream = new_stream(*context, 0, 0);
    contexts[device].is_retained = true;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = current;
    return is_initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ANYWHERE;
    REQUIRE(!context || (context >= contexts && context < contexts + DEVICES && context->is_retained), INVALID_CONTEXT);
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    IN_CONTEXT;
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == current && stream->capture) return spoil(stream->capture);
    drain_context(current);
    return current->failure;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(current->device + peer->device == 1, PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!current->reaches[peer->device], PEER_ACCESS_ALREADY_ENABLED);
    current->reaches[peer->device] = true;
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    IN_CONTEXT;
    REQUIRE(current->reaches[peer->device], PEER_ACCESS_NOT_ENABLED);
    current->reaches[peer->device] = false;
    return CUDA_SUCCESS;
}

/* Not in CUDA, where only a new process recovers from a failed kernel. */
void double_forget_failures(void) {
    for (int device = 0; device < DEVICES; ++device) contexts[device].failure = CUDA_SUCCESS;
}
