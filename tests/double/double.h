/* A stand-in for libcuda.so.1 that checks and logs each call, and runs kernels on the host. __init__.py drives it.
 *
 * It is as unhelpful as CUDA allows: work waits until something demands it, and the host cannot touch device memory.
 */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    DEVICES = 3,
    SHARED_BY_DEFAULT = 48 << 10,
    SHARED_AT_MOST = 227 << 10,
    MULTIPROCESSORS = 4,
    LARGEST_CLUSTER = 16
};

/* devices.c */

struct CUctx_st {
    int device, arch;
    bool is_retained, reaches[DEVICES];
    CUresult failure; /* of a kernel; it sticks */
    CUstream null_stream;
};

extern struct CUctx_st contexts[DEVICES];
extern _Thread_local CUcontext current;

CUresult enter(const char* function, bool needs_context);
void leave(CUresult* entered);
void note(const char* format, ...) __attribute__((format(printf, 1, 2)));
CUresult refuse(CUresult status, const char* condition);
_Noreturn void die(const char* why);
int driver_version(void);

/* Each function starts with one of these. They take the lock until it returns, and start its line in the log. */
#define ENTER(needs_context)                                                           \
    __attribute__((cleanup(leave))) CUresult entered = enter(__func__, needs_context); \
    if (entered) return entered
#define ANYWHERE ENTER(false)
#define IN_CONTEXT ENTER(true)
#define REQUIRE(condition, status) \
    if (!(condition)) return refuse(CUDA_ERROR_##status, #condition)
#define TRY(call)                     \
    do {                              \
        const CUresult status = call; \
        if (status) return status;    \
    } while (0)

/* streams.c */

typedef struct {
    struct Work** at; /* never changed or freed */
    size_t count;
} Nodes;

typedef struct Work {
    void (*run)(struct Work*);
    struct Work* next;
    unsigned long number; /* in the order of submission */
    void *target, *source;
    size_t size, width;
    unsigned long value;
    void* owned; /* freed once the work has run, unless it is in a graph */
    bool is_cooperative;
    Nodes before;        /* in a graph */
    unsigned long visit; /* the last walk of its graph that has reached it */
} Work;

typedef struct {
    Work *first, *last;
} Queue;

struct CUstream_st {
    CUcontext context;
    CUstream next;
    Queue queue;
    unsigned flags;
    int priority;
    bool is_destroyed;
    int running; /* how much of its work has begun and not ended */
    CUgraph capture;
    Nodes follows; /* in that capture */
};

struct CUevent_st {
    CUevent next;
    CUcontext context;
    unsigned flags;
    CUstream stream; /* where it was last recorded */
    unsigned long number;
    CUgraph capture;
    Nodes follows; /* in that capture */
};

extern CUstream streams;

CUstream new_stream(CUcontext context, unsigned flags, int priority);
CUstream find_stream(CUstream handle);
bool is_event(CUevent event);
void record(CUevent event, CUstream stream);
void append(Queue* queue, Work work);
CUresult submit(CUstream handle, Work work);
void drain_context(CUcontext context);
void overlap_cooperative_launch(void);

/* graphs.c */

struct CUgraph_st {
    Queue queue;
    CUstream origin;
    CUstreamCaptureMode mode;
    bool is_spoilt, is_destroyed, is_body, has_pageable_copies;
    cuuint64_t id;
    CUuserObject objects;
};

Nodes joined(Nodes nodes, const void* more, size_t count);
CUresult spoil(CUgraph capture);
CUresult forbidden_in_captures(void);

/* memory.c */

void open_device_memory(bool is_open);
bool is_in_arena(const char* address);
bool is_pinned(const char* address);
CUresult submit_copy(CUdeviceptr target, CUdeviceptr source, size_t size, bool may_stage, CUstream stream);

/* threads.c */

typedef struct {
    unsigned x, y, z;
} Dim3;

typedef struct {
    void (*entry)(const void* arguments);
    char* (*shared_memory)(void);
    Dim3 grid, block, cluster;
    unsigned shared_bytes;
    bool is_cooperative;
    char arguments[];
} Grid;

CUresult run_grid(const Grid* grid);
void fail_launch(CUresult status);
unsigned running_lane(void);
unsigned long running_warp(void); /* differs between all that run side by side */
long shared_offset(const void* address); /* negative outside the block's dynamic shared memory */

/* counters.c */

#define COUNTERS(X)                                                                                                \
    X(threads) X(blocks) X(barriers) X(load_requests) X(load_sectors) X(store_requests) X(store_sectors)           \
    X(wide_requests) X(global_atomics) X(shared_requests) X(shared_atomics) X(bank_conflicts) X(host_atomics)       \
    X(shared_races)
#define DECLARE_COUNTER(name) unsigned long name;
typedef struct {
    COUNTERS(DECLARE_COUNTER)
} Counts;
typedef enum { LOAD, STORE, ATOMIC } AccessKind; /* as in shim.hpp */

extern Counts tally; /* of the launch that is running */
extern bool double_is_counting;

void double_access(AccessKind kind, const void* address, unsigned bytes, const void* site);
void count_requests(void);
void watch_for_races(AccessKind kind, long offset, unsigned bytes);
unsigned long running_epoch(void); /* It is another for each block, and after each of its barriers. */
void write_counts(const char* entry);
