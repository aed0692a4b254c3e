/* Launches through the CUDA driver, which is opened at the first launch. The structs are those of cuda.h. */

enum { MOST_DEVICES = 64, PORTABLE_CLUSTER_BLOCKS = 8, SHARED_BY_DEFAULT = 48 << 10 };
enum { SHARED_SIZE_BYTES = 1, MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14 };
enum { MULTIPROCESSOR_COUNT = 16, COMPUTE_CAPABILITY_MAJOR = 75 };

typedef struct {
    int32_t id, padding;
    char value[64];
} Attribute;

typedef struct {
    uint32_t grid[3], block[3], shared_bytes;
    void* stream;
    Attribute* attributes;
    uint32_t count;
} DriverConfig;

typedef struct {
    const void* data;
    const char* entry;
    int arch;
    uint32_t shared_bytes;
} Image;

typedef struct {
    void* function;
    const Image* image;
    int allowed_bytes;
    bool allows_large_clusters;
} Loaded;

typedef struct CudaCode {
    const Image* images; /* the best first */
    int image_count;
    uint32_t most_threads, most_cluster_blocks, cluster[3]; /* zeros where the kernel does not say */
    bool requires_block, grid_stride;
    Loaded* loaded; /* on each device */
    /* Of a kernel whose atomics are deterministic: what launches it, and its `RecordDemand`. */
    TreadleStatus (*start_in_order)(Launch* launch, const void* code);
    const void* demand;
    const struct CudaCode* typical; /* the same kernel, specialised; or NULL */
    const Facts* facts;             /* that this code counts on; or NULL */
} CudaCode;

enum { COPY_STRIDED, ORDERED_SUMS }; /* the kernels of the .cu files in runtime/cuda/ */
static const CudaCode* helper_code(int helper);

#define DRIVER_FUNCTIONS(F)                                   \
    F(cuInit, unsigned)                                       \
    F(cuDriverGetVersion, int*)                               \
    F(cuGetErrorString, int, const char**)                    \
    F(cuDeviceGet, int*, int)                                 \
    F(cuDeviceGetAttribute, int*, int, int)                   \
    F(cuDevicePrimaryCtxRetain, void**, int)                  \
    F(cuCtxGetCurrent, void**)                                \
    F(cuCtxSetCurrent, void*)                                 \
    F(cuCtxSynchronize, void)                                 \
    F(cuStreamSynchronize, void*)                             \
    F(cuMemAllocAsync, char**, size_t, void*)                 \
    F(cuMemFreeAsync, char*, void*)                           \
    F(cuMemsetD8Async, char*, unsigned char, size_t, void*)   \
    F(cuMemcpyAsync, void*, const void*, size_t, void*)       \
    F(cuModuleLoadData, void**, const void*)                  \
    F(cuModuleGetFunction, void**, void*, const char*)        \
    F(cuFuncGetAttribute, int*, int, void*)                   \
    F(cuFuncSetAttribute, void*, int, int)                    \
    F(cuLaunchKernelEx, const DriverConfig*, void*, void**, void**)

static struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
    DRIVER_FUNCTIONS(DECLARE)
    int version; /* 0 until the driver is open */
    void* contexts[MOST_DEVICES];
    int multiprocessors[MOST_DEVICES], major_archs[MOST_DEVICES];
} driver;

static pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;

static TreadleStatus checked(const char* function, int result) {
    const char* text = NULL;
    if (!result) return TREADLE_OK;
    driver.cuGetErrorString(result, &text);
    return fail(TREADLE_RUNTIME_ERROR, "%s failed with CUDA error %d: %s", function, result, text ? text : "unknown");
}

#define CALL(function, ...) checked(#function, driver.function(__VA_ARGS__))

static TreadleStatus open_driver(void) {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return fail(TREADLE_RUNTIME_ERROR, "no NVIDIA driver was found (%s)", dlerror());
#define FIND(name, ...) \
    if (!(driver.name = (__typeof__(driver.name))dlsym(library, #name))) \
        return fail(TREADLE_RUNTIME_ERROR, "the NVIDIA driver lacks " #name);
    DRIVER_FUNCTIONS(FIND)
    TRY(CALL(cuInit, 0));
    return CALL(cuDriverGetVersion, &driver.version);
}

static TreadleStatus find_context(int ordinal, void** context) {
    int device;
    if (!driver.version) TRY(open_driver());
    REQUIRE(ordinal < MOST_DEVICES, "there is no device %d", ordinal);
    if (!driver.contexts[ordinal]) {
        TRY(CALL(cuDeviceGet, &device, ordinal));
        TRY(CALL(cuDeviceGetAttribute, &driver.multiprocessors[ordinal], MULTIPROCESSOR_COUNT, device));
        TRY(CALL(cuDeviceGetAttribute, &driver.major_archs[ordinal], COMPUTE_CAPABILITY_MAJOR, device));
        TRY(CALL(cuDevicePrimaryCtxRetain, &driver.contexts[ordinal], device));
    }
    *context = driver.contexts[ordinal];
    return TREADLE_OK;
}

static TreadleStatus load(const CudaCode* code, Loaded* loaded) {
    void *module, *function;
    int static_bytes;
    const Image* image = code->images;
    while (CALL(cuModuleLoadData, &module, image->data)) {
        if (++image < code->images + code->image_count) continue;
        const size_t length = strlen(last_error);
        snprintf(last_error + length, sizeof last_error - length, " (the kernel was exported for " TREADLE_ARCHS ")");
        return TREADLE_RUNTIME_ERROR;
    }
    TRY(CALL(cuModuleGetFunction, &function, module, image->entry));
    TRY(CALL(cuFuncGetAttribute, &static_bytes, SHARED_SIZE_BYTES, function));
    const Loaded fresh = {function, image, SHARED_BY_DEFAULT - static_bytes, false};
    *loaded = fresh;
    return TREADLE_OK;
}

/* The best that the device can run. It is loaded when this returns. */
static TreadleStatus find_image(const Device* device, const CudaCode* code, const Image** image) {
    Loaded* loaded = &code->loaded[device->ordinal];
    pthread_mutex_lock(&driver_lock);
    const TreadleStatus status = loaded->function ? TREADLE_OK : load(code, loaded);
    *image = loaded->image;
    pthread_mutex_unlock(&driver_lock);
    return status;
}

/* Opts in to what the launch needs, unless its configuration has a rule of its own. */
static TreadleStatus prepare(const CudaCode* code, Loaded* loaded, const TreadleLaunchConfig* config, int shared_bytes) {
    const uint32_t* cluster = config->has_preferred_cluster ? config->preferred_cluster
                              : config->has_cluster         ? config->cluster
                                                            : code->cluster;
    if (shared_bytes > loaded->allowed_bytes && !(config->has_shared_memory_mode && config->shared_memory_mode)) {
        TRY(CALL(cuFuncSetAttribute, loaded->function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes));
        loaded->allowed_bytes = shared_bytes;
    }
    if (volume(cluster) > PORTABLE_CLUSTER_BLOCKS && !loaded->allows_large_clusters &&
        !(config->has_portable_cluster_size_mode && config->portable_cluster_size_mode)) {
        TRY(CALL(cuFuncSetAttribute, loaded->function, NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
        loaded->allows_large_clusters = true;
    }
    return TREADLE_OK;
}

static TreadleStatus encode_attributes(const TreadleLaunchConfig* config, DriverConfig* encoded);

static TreadleStatus require_driver(const char* field, int needed) {
    REQUIRE(driver.version >= needed, "LaunchConfig.%s needs CUDA %d.%d, but the driver has %d.%d", field,
            needed / 1000, needed % 1000 / 10, driver.version / 1000, driver.version % 1000 / 10);
    return TREADLE_OK;
}

static void choose_grid(Launch* launch, int64_t blocks) {
    launch->config.grid[0] = (uint32_t)(blocks < INT32_MAX ? blocks : INT32_MAX);
    launch->config.grid[1] = launch->config.grid[2] = 1;
    memcpy(launch->config.block, launch->build->block, sizeof launch->config.block);
}

static TreadleStatus check_cluster(const Kernel* kernel, const CudaCode* code, const char* field,
                                   const uint32_t* asked) {
    REQUIRE_OF_LAUNCH(code->images->arch >= 90, "%s needs sm_90, but it was exported for " TREADLE_ARCHS, field);
    REQUIRE_OF_LAUNCH(!code->cluster[0] || equal(asked, code->cluster),
                      "%s is not the cluster that it was compiled for", field);
    REQUIRE_OF_LAUNCH(!code->most_cluster_blocks || volume(asked) <= code->most_cluster_blocks,
                      "%s exceeds its max_blocks_per_cluster of %u", field, code->most_cluster_blocks);
    return TREADLE_OK;
}

static TreadleStatus check_limits(const Launch* launch, const CudaCode* code) {
    const Kernel* kernel = launch->kernel;
    const TreadleLaunchConfig* config = &launch->config;
    REQUIRE_OF_LAUNCH(!code->most_threads || volume(config->block) <= code->most_threads,
                      "the block exceeds its launch_bounds of %u", code->most_threads);
    REQUIRE_OF_LAUNCH(!code->requires_block || equal(config->block, launch->build->block),
                      "the block is not its required one");
    REQUIRE_OF_LAUNCH(code->grid_stride || (launch->threads - 1) / volume(config->block) < volume(config->grid),
                      "it has grid_stride=False, so its grid must hold all its threads");
    REQUIRE_OF_LAUNCH(!code->cluster[0] || divides(code->cluster, config->grid),
                      "the grid must be a multiple of its cluster");
    if (config->has_cluster) TRY(check_cluster(kernel, code, "cluster", config->cluster));
    if (config->has_preferred_cluster)
        TRY(check_cluster(kernel, code, "preferred_cluster", config->preferred_cluster));
    return TREADLE_OK;
}

static bool has_room(const TreadleLaunchConfig* config, const Image* image) {
    return !config->has_dynamic_smem_bytes || config->dynamic_smem_bytes >= image->shared_bytes;
}

/* Older code has no cluster barrier and no wait for dependencies, so it would race on a GPU that overlaps launches. */
static TreadleStatus check_image(const Launch* launch, const Image* image) {
    const Kernel* kernel = launch->kernel;
    const TreadleLaunchConfig* config = &launch->config;
    const bool overlaps = config->has_programmatic_stream_serialization && config->programmatic_stream_serialization &&
                          driver.major_archs[launch->device->ordinal] >= 9;
    REQUIRE_OF_LAUNCH(image->arch >= 90 || !(config->has_cluster || overlaps),
                      "LaunchConfig.%s needs sm_90, but this device runs its code for sm_%d",
                      config->has_cluster ? "cluster" : "programmatic_stream_serialization", image->arch);
    REQUIRE_OF_LAUNCH(has_room(config, image), "its tiles need dynamic_smem_bytes=%u", image->shared_bytes);
    return TREADLE_OK;
}

static TreadleStatus send_kernel(const Device* device, const CudaCode* code, TreadleLaunchConfig config,
                                 void* arguments) {
    Loaded* loaded = &code->loaded[device->ordinal];
    const Image* image;
    TRY(find_image(device, code, &image));
    Attribute attributes[TREADLE_MOST_ATTRIBUTES];
    memset(attributes, 0, sizeof attributes);
    DriverConfig encoded = {{0}, {0}, image->shared_bytes, device->stream, attributes, 0};
    if (config.has_dynamic_smem_bytes) encoded.shared_bytes = config.dynamic_smem_bytes;
    pthread_mutex_lock(&driver_lock);
    const TreadleStatus status = prepare(code, loaded, &config, (int)encoded.shared_bytes);
    pthread_mutex_unlock(&driver_lock);
    TRY(status);
    /* With a required block, the driver wants the number of clusters, and takes the rest from the kernel. */
    for (int axis = 0; axis < 3; ++axis) {
        encoded.grid[axis] = code->requires_block ? config.grid[axis] / code->cluster[axis] : config.grid[axis];
        encoded.block[axis] = code->requires_block ? 1 : config.block[axis];
    }
    if (code->requires_block) config.has_cluster = config.has_preferred_cluster = false;
    TRY(encode_attributes(&config, &encoded));
    return CALL(cuLaunchKernelEx, &encoded, loaded->function, &arguments, NULL);
}

static TreadleStatus send_helper(const Device* device, int helper, int64_t threads, void* arguments) {
    enum { BLOCK = 256, MOST_BLOCKS = 1 << 16 };
    TreadleLaunchConfig config;
    memset(&config, 0, sizeof config);
    config.grid[0] = (uint32_t)least(divide_up(threads, BLOCK), MOST_BLOCKS);
    config.block[0] = BLOCK;
    config.grid[1] = config.grid[2] = config.block[1] = config.block[2] = 1;
    return send_kernel(device, helper_code(helper), config, arguments);
}

static TreadleStatus start_on_cuda(Launch* launch, const void* record) {
    const CudaCode* code = (const CudaCode*)record;
    const Device* device = launch->device;
    const Image* image = NULL;
    if (!launch->has_config) choose_grid(launch, divide_up(launch->threads, volume(launch->build->block)));
    TRY(check_limits(launch, code));
    if (code->typical && facts_hold(launch, code->typical->facts)) TRY(find_image(device, code->typical, &image));
    if (image && has_room(&launch->config, image)) code = code->typical;
    else TRY(find_image(device, code, &image));
    TRY(check_image(launch, image));
    if (code->start_in_order) return code->start_in_order(launch, code);
    if (!code->facts || !code->facts->has_own_grid) return send_kernel(device, code, launch->config, launch->fault_record);
    choose_grid(launch, number_threads(launch, code->facts, driver.multiprocessors[device->ordinal]));
    return send_kernel(device, code, launch->config, &launch->numbering);
}

static TreadleStatus enter_cuda(Device* device) {
    void *context = NULL, *(*get_stream)(int32_t, int32_t) = device->has_stream ? NULL : TVM_FFI(TVMFFIEnvGetStream);
    pthread_mutex_lock(&driver_lock);
    const TreadleStatus status = find_context(device->ordinal, &context);
    pthread_mutex_unlock(&driver_lock);
    TRY(status);
    if (!device->has_stream) device->stream = get_stream ? get_stream(kDLCUDA, device->ordinal) : NULL;
    TRY(CALL(cuCtxGetCurrent, &device->earlier_context));
    return device->earlier_context == context ? TREADLE_OK : CALL(cuCtxSetCurrent, context);
}

static void leave_cuda(const Device* device) {
    if (device->earlier_context != driver.contexts[device->ordinal]) driver.cuCtxSetCurrent(device->earlier_context);
}

static TreadleStatus allocate_on_cuda(const Device* device, size_t bytes, char** data) {
    return CALL(cuMemAllocAsync, data, bytes, device->stream);
}

static void release_on_cuda(const Device* device, char* data) { driver.cuMemFreeAsync(data, device->stream); }

static TreadleStatus clear_on_cuda(const Device* device, char* data, size_t bytes) {
    return bytes ? CALL(cuMemsetD8Async, data, 0, bytes, device->stream) : TREADLE_OK;
}

static TreadleStatus copy_on_cuda(const Device* device, void* to, const void* from, size_t bytes) {
    return bytes ? CALL(cuMemcpyAsync, to, from, bytes, device->stream) : TREADLE_OK;
}

static TreadleStatus rearrange_on_cuda(const Device* device, const View* to, const View* from) {
    struct {
        char *to, *from;
        int64_t word, shape[5], to_strides[5], from_strides[5], pattern[32];
    } copy; /* as in copy_strided.cu */
    memset(&copy, 0, sizeof copy);
    copy.to = to->array.data, copy.from = from->array.data;
    int64_t bits = 8 | to->element_bytes | (intptr_t)copy.to | (intptr_t)copy.from;
    for (int axis = 0; axis < MOST_AXES; ++axis) {
        copy.shape[axis] = axis < to->ndim ? to->array.shape[axis] : 1;
        bits |= copy.to_strides[axis] = to->array.strides[axis];
        bits |= copy.from_strides[axis] = from->array.strides[axis];
    }
    copy.word = copy.to_strides[4] = copy.from_strides[4] = bits & -bits;
    copy.shape[4] = to->element_bytes / copy.word;
    return send_helper(device, COPY_STRIDED, count_elements(to) * copy.shape[4], &copy);
}

static TreadleStatus wait_on_cuda(const Device* device, bool for_all_streams) {
    if (for_all_streams) return checked("cuCtxSynchronize", driver.cuCtxSynchronize());
    return CALL(cuStreamSynchronize, device->stream);
}

static const Backend cuda_backend = {
    true, enter_cuda, leave_cuda, start_on_cuda, allocate_on_cuda, release_on_cuda, clear_on_cuda, copy_on_cuda,
    rearrange_on_cuda, wait_on_cuda};
