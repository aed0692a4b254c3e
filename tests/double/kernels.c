/* Modules and launches.
 *
 * The host cannot run a cubin. So, for each image that NVRTC makes, __init__.py leaves three files in DOUBLE_FOLDER,
 * named after its hash: what the cubin says of its entry points, the CUDA source, and a script that builds that source
 * for the host.
 */
#include "double.h"

#include <dlfcn.h>
#include <elf.h>

struct CUmod_st {
    char stem[1024];
    CUcontext context;
    void* libraries[2]; /* the second one counts */
    bool is_unloaded;
};

struct CUfunc_st {
    CUmodule module;
    char name[512];
    int arch, argument_bytes, registers, local_bytes, static_bytes, most_threads, most_cluster_blocks;
    Dim3 block, cluster; /* zeros unless they are required */
    int allowed_bytes, allows_large_clusters;
};

static size_t image_size(const void* image) {
    const Elf64_Ehdr* elf = image;
    if (strncmp(image, ELFMAG, SELFMAG)) return strlen(image);
    const size_t sections = elf->e_shoff + elf->e_shnum * elf->e_shentsize;
    const size_t segments = elf->e_phoff + elf->e_phnum * elf->e_phentsize;
    return sections > segments ? sections : segments;
}

unsigned long double_hash(const unsigned char* image) {
    unsigned long hash = 0;
    for (size_t k = image_size(image); k--;) hash = hash * 1000003 + image[k];
    return hash;
}

static FILE* open_entries(CUmodule module) {
    char path[1100];
    snprintf(path, sizeof path, "%s.entries", module->stem);
    return fopen(path, "r");
}

static bool read_entry(FILE* file, CUfunction f) {
    return 14 == fscanf(file, "%511s %d %d %d %d %d %d %d %u %u %u %u %u %u", f->name, &f->arch, &f->argument_bytes,
                        &f->registers, &f->local_bytes, &f->static_bytes, &f->most_threads, &f->most_cluster_blocks,
                        &f->block.x, &f->block.y, &f->block.z, &f->cluster.x, &f->cluster.y, &f->cluster.z);
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
    IN_CONTEXT;
    const CUmodule module = calloc(1, sizeof *module);
    const bool is_ptx = strncmp(image, ELFMAG, SELFMAG);
    snprintf(module->stem, sizeof module->stem, "%s/%lx", getenv("DOUBLE_FOLDER"), double_hash(image));
    FILE* entries = open_entries(module);
    REQUIRE(entries, INVALID_IMAGE);
    struct CUfunc_st first;
    if (!read_entry(entries, &first)) die("an image has no entry point");
    fclose(entries);
    note(", \"form\": \"%s\", \"arch\": %d", is_ptx ? "ptx" : "cubin", first.arch);
    REQUIRE(first.arch <= current->arch && (is_ptx || first.arch / 10 == current->arch / 10), NO_BINARY_FOR_GPU);
    int major, minor; /* PTX 9.1 came with CUDA 13.1 */
    if (is_ptx && sscanf(strstr(image, ".version"), ".version %d.%d", &major, &minor) == 2)
        REQUIRE(1000 * (major + 4) + 10 * minor <= driver_version(), UNSUPPORTED_PTX_VERSION);
    module->context = current;
    *loaded = module;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    REQUIRE(!module->is_unloaded, INVALID_VALUE);
    module->is_unloaded = true;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* found, CUmodule module, const char* name) {
    IN_CONTEXT;
    const CUfunction function = calloc(1, sizeof *function);
    FILE* entries = open_entries(module);
    while (read_entry(entries, function) && strcmp(function->name, name)) continue;
    fclose(entries);
    REQUIRE(!strcmp(function->name, name), NOT_FOUND);
    function->module = module;
    function->allowed_bytes = SHARED_BY_DEFAULT - function->static_bytes;
    *found = function;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
    IN_CONTEXT;
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = function->registers; break;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *value = function->local_bytes; break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = function->static_bytes; break;
    default: return refuse(CUDA_ERROR_INVALID_VALUE, "an attribute that the double has");
    }
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT;
    note(", \"attribute\": %d, \"value\": %d", attribute, value);
    if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
        function->allows_large_clusters = value;
        return CUDA_SUCCESS;
    }
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
    REQUIRE(value + function->static_bytes <= SHARED_AT_MOST, INVALID_VALUE);
    function->allowed_bytes = value;
    return CUDA_SUCCESS;
}

/* A launch's attributes by their ID, with zeros for those that it does not have. */
typedef CUlaunchAttributeValue Attributes[32];

static void note_attribute(CUlaunchAttributeID id, const CUlaunchAttributeValue* v) {
#define CASE(ID, name, format, ...) \
    case CU_LAUNCH_ATTRIBUTE_##ID: return note("\"" name "\": [" format "]", __VA_ARGS__)
    switch (id) {
        CASE(CLUSTER_DIMENSION, "cluster", "%u, %u, %u", v->clusterDim.x, v->clusterDim.y, v->clusterDim.z);
        CASE(PREFERRED_CLUSTER_DIMENSION, "preferred_cluster", "%u, %u, %u", v->preferredClusterDim.x,
             v->preferredClusterDim.y, v->preferredClusterDim.z);
        CASE(COOPERATIVE, "cooperative", "%d", v->cooperative);
        CASE(PROGRAMMATIC_STREAM_SERIALIZATION, "programmatic_stream_serialization", "%d",
             v->programmaticStreamSerializationAllowed);
        CASE(CLUSTER_SCHEDULING_POLICY_PREFERENCE, "cluster_scheduling_policy", "%d",
             v->clusterSchedulingPolicyPreference);
        CASE(PRIORITY, "priority", "%d", v->priority);
        CASE(MEM_SYNC_DOMAIN, "mem_sync_domain", "%d", v->memSyncDomain);
        CASE(MEM_SYNC_DOMAIN_MAP, "mem_sync_domain_map", "%d, %d", v->memSyncDomainMap.default_,
             v->memSyncDomainMap.remote);
        CASE(ACCESS_POLICY_WINDOW, "access_policy_window", "%zu, %zu, %.9g, %d, %d",
             (size_t)v->accessPolicyWindow.base_ptr, v->accessPolicyWindow.num_bytes, v->accessPolicyWindow.hitRatio,
             v->accessPolicyWindow.hitProp, v->accessPolicyWindow.missProp);
        CASE(PREFERRED_SHARED_MEMORY_CARVEOUT, "preferred_shared_memory_carveout", "%u", v->sharedMemCarveout);
        CASE(NVLINK_UTIL_CENTRIC_SCHEDULING, "nvlink_util_centric_scheduling", "%u", v->nvlinkUtilCentricScheduling);
        CASE(PORTABLE_CLUSTER_SIZE_MODE, "portable_cluster_size_mode", "%d", v->portableClusterSizeMode);
        CASE(SHARED_MEMORY_MODE, "shared_memory_mode", "%d", v->sharedMemoryMode);
        CASE(PROGRAMMATIC_EVENT, "programmatic_event", "%zu, %d, %d", (size_t)v->programmaticEvent.event,
             v->programmaticEvent.flags, v->programmaticEvent.triggerAtBlockStart);
        CASE(LAUNCH_COMPLETION_EVENT, "launch_completion_event", "%zu, %d", (size_t)v->launchCompletionEvent.event,
             v->launchCompletionEvent.flags);
    default: die("a launch has an attribute that is not for launches");
    }
}

static void note_bytes(const char* name, const void* bytes, size_t size) {
    note(", \"%s\": \"", name);
    for (size_t k = 0; k < size; ++k) note("%02x", ((const unsigned char*)bytes)[k]);
    note("\"");
}

static unsigned long volume(Dim3 dim) { return (unsigned long)dim.x * dim.y * dim.z; }
static bool divides(Dim3 a, Dim3 b) { return volume(a) && !(b.x % a.x || b.y % a.y || b.z % a.z); }
static bool equal(Dim3 a, Dim3 b) { return divides(a, b) && divides(b, a); }

static CUresult check_cluster(CUfunction function, Dim3 cluster, const Grid* grid, const Attributes attributes) {
    const int mode = attributes[CU_LAUNCH_ATTRIBUTE_PORTABLE_CLUSTER_SIZE_MODE].portableClusterSizeMode;
    const bool may_be_large =
        mode ? mode == CU_LAUNCH_PORTABLE_CLUSTER_MODE_ALLOW_NON_PORTABLE : function->allows_large_clusters;
    REQUIRE(current->arch >= 90, NOT_SUPPORTED);
    REQUIRE(divides(cluster, grid->grid), INVALID_CLUSTER_SIZE);
    REQUIRE(volume(cluster) <= (may_be_large ? LARGEST_CLUSTER : 8), INVALID_CLUSTER_SIZE);
    REQUIRE(!volume(function->cluster) || equal(cluster, function->cluster), INVALID_CLUSTER_SIZE);
    REQUIRE(!function->most_cluster_blocks || volume(cluster) <= function->most_cluster_blocks, INVALID_CLUSTER_SIZE);
    return CUDA_SUCCESS;
}

static CUresult check_shared_memory(CUfunction function, const Grid* grid, const Attributes attributes) {
    const int mode = attributes[CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE].sharedMemoryMode;
    const int most = mode == CU_SHARED_MEMORY_MODE_REQUIRE_PORTABLE ? SHARED_BY_DEFAULT : SHARED_AT_MOST;
    REQUIRE(grid->shared_bytes <= (mode ? most - function->static_bytes : function->allowed_bytes), INVALID_VALUE);
    return CUDA_SUCCESS;
}

/* Logs a configuration, holds it to the rules in cuda.h, and works out the grid that it stands for. */
static CUresult decode(const CUlaunchConfig* config, CUfunction function, Grid* grid, Attributes attributes) {
    grid->grid = (Dim3){config->gridDimX, config->gridDimY, config->gridDimZ};
    grid->block = (Dim3){config->blockDimX, config->blockDimY, config->blockDimZ};
    grid->shared_bytes = config->sharedMemBytes;
    note(
        ", \"entry\": \"%s\", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared_bytes\": %u, \"attributes\": {",
        function->name, grid->grid.x, grid->grid.y, grid->grid.z, grid->block.x, grid->block.y, grid->block.z,
        grid->shared_bytes);
    for (unsigned k = 0; k < config->numAttrs; ++k) {
        note("%s", k ? ", " : "");
        note_attribute(config->attrs[k].id, &config->attrs[k].value);
        attributes[config->attrs[k].id] = config->attrs[k].value;
    }
    note("}");
    note_bytes("attribute_bytes", config->attrs, config->numAttrs * sizeof *config->attrs);

    Dim3 preferred;
    memcpy(&grid->cluster, &attributes[CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION].clusterDim, sizeof(Dim3));
    memcpy(&preferred, &attributes[CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION].preferredClusterDim, sizeof(Dim3));
    if (!volume(grid->cluster)) grid->cluster = function->cluster;
    if (volume(function->block)) {
        const Dim3 clusters = grid->grid, size = grid->cluster;
        REQUIRE(volume(grid->block) == CU_LAUNCH_KERNEL_REQUIRED_BLOCK_DIM, INVALID_VALUE);
        grid->block = function->block;
        grid->grid = (Dim3){clusters.x * size.x, clusters.y * size.y, clusters.z * size.z};
    }
    REQUIRE(!function->module->is_unloaded && function->module->context == current, INVALID_HANDLE);
    REQUIRE(volume(grid->grid) && grid->grid.x < 1u << 31 && grid->grid.y < 65536 && grid->grid.z < 65536,
            INVALID_VALUE);
    REQUIRE(volume(grid->block) && volume(grid->block) <= function->most_threads && grid->block.z <= 64, INVALID_VALUE);
    const unsigned long threads_with_registers = (volume(grid->block) + 127) / 128 * 128;
    REQUIRE(threads_with_registers * ((function->registers + 7) / 8 * 8) <= 65536, LAUNCH_OUT_OF_RESOURCES);
    if (volume(grid->cluster)) TRY(check_cluster(function, grid->cluster, grid, attributes));
    if (volume(preferred)) {
        REQUIRE(divides(grid->cluster, preferred) && preferred.z == grid->cluster.z, INVALID_VALUE);
        TRY(check_cluster(function, preferred, grid, attributes));
    }
    if (!volume(grid->cluster)) grid->cluster = (Dim3){1, 1, 1};
    grid->is_cooperative = attributes[CU_LAUNCH_ATTRIBUTE_COOPERATIVE].cooperative;
    REQUIRE(!grid->is_cooperative || volume(grid->grid) <= 32 * MULTIPROCESSORS, COOPERATIVE_LAUNCH_TOO_LARGE);
    REQUIRE(attributes[CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW].accessPolicyWindow.missProp !=
                CU_ACCESS_PROPERTY_PERSISTING,
            INVALID_VALUE);
    return check_shared_memory(function, grid, attributes);
}

static void run_launch(Work* work) {
    const CUfunction function = work->target;
    const CUmodule module = function->module;
    Grid* grid = work->source;
    char text[1100];
    if (module->is_unloaded) die("a module was unloaded before its kernel ran");
    void** library = &module->libraries[double_is_counting];
    if (!*library) {
        const char* kind = double_is_counting ? ".counted" : "";
        snprintf(text, sizeof text, "sh '%s%s.sh'", module->stem, kind);
        if (system(text)) die("the CUDA source does not build for the host");
        snprintf(text, sizeof text, "%s%s.so", module->stem, kind);
        if (!(*library = dlopen(text, RTLD_NOW))) die(dlerror());
    }
    snprintf(text, sizeof text, "run_%s", function->name);
    grid->entry = dlsym(*library, text);
    grid->shared_memory = dlsym(*library, "find_shared_memory");
    tally = (Counts){volume(grid->grid) * volume(grid->block), volume(grid->grid)};
    if (!current->failure) current->failure = run_grid(grid);
    if (double_is_counting) write_counts(function->name);
    fflush(stdout);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
    IN_CONTEXT;
    Attributes attributes = {0};
    Grid* grid = calloc(1, sizeof *grid + function->argument_bytes);
    TRY(decode(config, function, grid, attributes));
    REQUIRE(!extra && (arguments || !function->argument_bytes), INVALID_VALUE);
    if (arguments) memcpy(grid->arguments, arguments[0], function->argument_bytes);
    note_bytes("arguments", grid->arguments, function->argument_bytes);
    const CUevent events[] = {attributes[CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT].programmaticEvent.event,
                              attributes[CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT].launchCompletionEvent.event};
    for (int k = 0; k < 2; ++k)
        REQUIRE(!events[k] || (is_event(events[k]) && events[k]->flags == CU_EVENT_DISABLE_TIMING), INVALID_HANDLE);
    TRY(submit(config->hStream, (Work){run_launch, .target = function, grid, .owned = grid, grid->is_cooperative}));
    for (int k = 0; k < 2; ++k)
        if (events[k]) record(events[k], find_stream(config->hStream));
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function, const CUlaunchConfig* config) {
    IN_CONTEXT;
    Attributes attributes = {0};
    Grid grid;
    *clusters = 1;
    return decode(config, function, &grid, attributes);
}

CUresult cuOccupancyMaxPotentialBlockSize(int* blocks, int* size, CUfunction function,
                                          CUoccupancyB2DSize shared_bytes_of, size_t shared_bytes, int limit) {
    IN_CONTEXT;
    REQUIRE(!shared_bytes_of && shared_bytes <= function->allowed_bytes, INVALID_VALUE);
    *size = limit && limit < function->most_threads ? limit : function->most_threads;
    *blocks = MULTIPROCESSORS * (2048 / *size);
    return CUDA_SUCCESS;
}
