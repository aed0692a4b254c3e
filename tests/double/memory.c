/* Device memory is one mapping that is open only while work runs. New and freed memory is filled with junk. */
#include "double.h"

#include <sys/mman.h>

#define ARENA_BYTES ((size_t)2 << 30)
enum { ALIGNMENT = 256, JUNK = 0xcd };
typedef enum { PLAIN, POOLED, PINNED } Kind;

typedef struct Allocation {
    struct Allocation* next; /* by address */
    char* start;
    size_t size;
    Kind kind;
    int device;
    bool is_managed;
    bool is_freed; /* as far as the host is concerned */
} Allocation;

struct CUmemPoolHandle_st {
    cuuint64_t threshold, used, most_used;
    CUmemAccess_flags access[DEVICES];
};

static struct CUmemPoolHandle_st pools[DEVICES];
static Allocation *on_devices, *pinned;
static char* arena;
static size_t touched;

void open_device_memory(bool is_open) {
    if (touched && mprotect(arena, touched, is_open ? PROT_READ | PROT_WRITE : PROT_NONE)) die("mprotect failed");
}

bool is_in_arena(const char* address) { return arena && address >= arena && address < arena + ARENA_BYTES; }

static Allocation** link_to(const char* address) {
    Allocation** link = is_in_arena(address) ? &on_devices : &pinned;
    while (*link && !(address >= (*link)->start && address < (*link)->start + (*link)->size)) link = &(*link)->next;
    return link;
}

bool is_pinned(const char* address) { return !is_in_arena(address) && *link_to(address); }

/* Anything outside the arena is taken to be host memory. */
static bool is_valid(CUdeviceptr address, size_t size) {
    const Allocation* found = *link_to((char*)address);
    if (!found) return address && !is_in_arena((char*)address);
    return !found->is_freed && (char*)address + size <= found->start + found->size;
}

static CUresult allocate(CUdeviceptr* address, size_t size, Kind kind) {
    REQUIRE(size, INVALID_VALUE);
    arena = arena ?: mmap(NULL, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    char* start = arena;
    Allocation** link = &on_devices;
    for (; *link && (size_t)((*link)->start - start) < size; link = &(*link)->next)
        start = (*link)->start + ((*link)->size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    REQUIRE(size <= (size_t)(arena + ARENA_BYTES - start), OUT_OF_MEMORY);
    const Allocation added = {*link, start, size, kind, current->device};
    *link = memcpy(malloc(sizeof added), &added, sizeof added);
    if (start + size > arena + touched) touched = start + size - arena;
    open_device_memory(true);
    memset(start, JUNK, size);
    open_device_memory(false);
    note(", \"size\": %zu", size);
    *address = (CUdeviceptr)start;
    return CUDA_SUCCESS;
}

static void run_free(Work* work) {
    Allocation **link = link_to(work->target), *freed = *link;
    memset(freed->start, JUNK, freed->size);
    if (freed->kind == POOLED) pools[freed->device].used -= freed->size;
    *link = freed->next;
    free(freed);
}

static CUresult mark_freed(void* address, Kind kind) {
    Allocation* found = *link_to(address);
    REQUIRE(found && found->start == address && found->kind == kind && !found->is_freed, INVALID_VALUE);
    found->is_freed = true;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
    IN_CONTEXT;
    TRY(forbidden_in_captures());
    return allocate(address, size, PLAIN);
}

/* Unlike real managed memory, the host cannot touch it. */
CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned flags) {
    IN_CONTEXT;
    TRY(forbidden_in_captures());
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL, INVALID_VALUE);
    TRY(allocate(address, size, PLAIN));
    (*link_to((char*)*address))->is_managed = true;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT;
    TRY(forbidden_in_captures());
    TRY(mark_freed((void*)address, PLAIN));
    open_device_memory(true);
    run_free(&(Work){.target = (void*)address});
    open_device_memory(false);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(find_stream(stream) && find_stream(stream)->context == current, INVALID_HANDLE);
    REQUIRE(!find_stream(stream)->capture, NOT_SUPPORTED); /* by the double */
    TRY(forbidden_in_captures());
    TRY(allocate(address, size, POOLED));
    const CUmemoryPool pool = &pools[current->device];
    pool->used += size;
    if (pool->used > pool->most_used) pool->most_used = pool->used;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    IN_CONTEXT;
    TRY(forbidden_in_captures());
    TRY(mark_freed((void*)address, POOLED));
    return submit(stream, (Work){run_free, .target = (void*)address});
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned flags) {
    IN_CONTEXT;
    TRY(forbidden_in_captures());
    REQUIRE(!posix_memalign(address, ALIGNMENT, size), OUT_OF_MEMORY);
    const Allocation added = {pinned, memset(*address, JUNK, size), size, PINNED};
    pinned = memcpy(malloc(sizeof added), &added, sizeof added);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
    IN_CONTEXT;
    TRY(forbidden_in_captures());
    TRY(mark_freed(address, PINNED));
    run_free(&(Work){.target = address});
    free(address);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* unused, size_t* total) {
    IN_CONTEXT;
    *unused = *total = ARENA_BYTES;
    for (Allocation* each = on_devices; each; each = each->next) *unused -= each->size;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* asked, void** answers, CUdeviceptr address) {
    IN_CONTEXT;
    const Allocation* found = *link_to((char*)address);
    for (unsigned k = 0; k < count; ++k) {
        if (asked[k] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned*)answers[k] = !found ? 0 : found->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        else if (asked[k] == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE)
            *(CUmemoryPool*)answers[k] = found && found->kind == POOLED ? &pools[found->device] : NULL;
        else if (asked[k] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int*)answers[k] = found ? found->device : -2;
        else if (asked[k] == CU_POINTER_ATTRIBUTE_IS_MANAGED) *(bool*)answers[k] = found && found->is_managed;
        else return refuse(CUDA_ERROR_INVALID_VALUE, "an attribute that the double has");
    }
    return CUDA_SUCCESS;
}

static void run_copy(Work* work) { memcpy(work->target, work->source, work->size); }

CUresult submit_copy(CUdeviceptr target, CUdeviceptr source, size_t size, bool may_stage, CUstream stream) {
    note(", \"size\": %zu", size);
    REQUIRE(is_valid(target, size) && is_valid(source, size), INVALID_VALUE);
    REQUIRE(target + size <= source || source + size <= target, INVALID_VALUE);
    REQUIRE(find_stream(stream), INVALID_HANDLE);
    const CUgraph capture = find_stream(stream)->capture;
    const bool is_pageable = !*link_to((char*)target) || !*link_to((char*)source);
    REQUIRE(!capture || !capture->is_body || !is_pageable, INVALID_VALUE);
    if (capture) capture->has_pageable_copies |= is_pageable;
    Work work = {run_copy, .target = (void*)target, (void*)source, size};
    if (may_stage && !*link_to(work.source) && !find_stream(stream)->capture) /* Pageable memory is staged at once. */
        work.source = work.owned = memcpy(malloc(size), work.source, size);
    return submit(stream, work);
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    IN_CONTEXT;
    return submit_copy(target, source, size, true, stream);
}

static void run_fill(Work* work) {
    for (size_t k = 0; k < work->size; ++k) memcpy((char*)work->target + k * work->width, &work->value, work->width);
}

#define DEFINE_FILL(name, Word)                                                                               \
    CUresult name(CUdeviceptr target, Word value, size_t count, CUstream stream) {                            \
        IN_CONTEXT;                                                                                           \
        REQUIRE(*link_to((char*)target) && is_valid(target, count * sizeof value), INVALID_VALUE);            \
        REQUIRE(target % sizeof value == 0, INVALID_VALUE);                                                   \
        return submit(stream, (Work){run_fill, .target = (void*)target, .size = count, sizeof value, value}); \
    }

DEFINE_FILL(cuMemsetD8Async, unsigned char)
DEFINE_FILL(cuMemsetD16Async, unsigned short)
DEFINE_FILL(cuMemsetD32Async, unsigned)

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
    ANYWHERE;
    *pool = &pools[device];
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    ANYWHERE;
    switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: *(cuuint64_t*)value = pool->threshold; break;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: *(cuuint64_t*)value = pool->used; break;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: *(cuuint64_t*)value = pool->most_used; break;
    default: return refuse(CUDA_ERROR_INVALID_VALUE, "an attribute that the double has");
    }
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    ANYWHERE;
    REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, INVALID_VALUE);
    pool->threshold = *(cuuint64_t*)value;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags* flags, CUmemoryPool pool, CUmemLocation* location) {
    ANYWHERE;
    REQUIRE(location->type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    *flags = pool->access[location->id];
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* access, size_t count) {
    ANYWHERE;
    REQUIRE(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    pool->access[access->location.id] = access->flags;
    return CUDA_SUCCESS;
}
