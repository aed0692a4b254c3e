/* The helper threads. They start when a launch first needs them, and last until the library is unloaded.
 *
 * One launch has them at a time, and another meanwhile runs on its caller alone. The caller works too, and takes back
 * its offer to a helper that has not begun, so a helper without a core holds up nothing.
 */

enum { MOST_WORKERS = 256, HELPER_STACK_BYTES = 8 << 20, SPINS_PER_LOOK = 64, APART = 128 /* bytes */ };
enum { IDLE, OFFERED, WORKING, DISMISSED };

#define PEEK(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define POKE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)

typedef struct __attribute__((aligned(APART))) {
    int state;
    bool is_asleep;
    pthread_cond_t wake;
    pthread_t thread;
} Helper;

static struct {
    Helper helpers[MOST_WORKERS]; /* from 1 on; the caller is worker 0 */
    int cores;                    /* 0 until they are counted */
    bool is_taken;
    /* The rest belongs to the launch that has taken it. */
    int helper_count;
    void (*share)(void* job, int worker);
    void* job;
    fenv_t float_mode;
    char* arena; /* for the workers' copies of arrays */
    uint64_t arena_key;
} pool;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static int state_of(const Helper* helper) { return __atomic_load_n(&helper->state, __ATOMIC_SEQ_CST); }

static bool change_state(Helper* helper, int from, int to) {
    return __atomic_compare_exchange_n(&helper->state, &from, to, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

/* Tells whether the helper left that state soon. */
static bool spin_while(const Helper* helper, int state) {
    for (const int64_t start = now(); now() - start < TREADLE_SPIN_TIME;)
        for (int spin = 0; spin < SPINS_PER_LOOK; ++spin) {
            if (state_of(helper) != state) return true;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("yield");
#endif
        }
    return false;
}

static void* help(void* self) {
    Helper* helper = (Helper*)self;
    while (state_of(helper) != DISMISSED) {
        if (!spin_while(helper, IDLE)) {
            lock_shared();
            __atomic_store_n(&helper->is_asleep, true, __ATOMIC_SEQ_CST);
            if (state_of(helper) == IDLE) pthread_cond_wait(&helper->wake, &shared_lock);
            POKE(helper->is_asleep, false);
            unlock_shared();
        }
        if (!change_state(helper, OFFERED, WORKING)) continue;
        fesetenv(&pool.float_mode);
        pool.share(pool.job, (int)(helper - pool.helpers));
        change_state(helper, WORKING, IDLE);
    }
    return NULL;
}

static void tell(Helper* helper, int state) {
    change_state(helper, IDLE, state);
    if (!__atomic_load_n(&helper->is_asleep, __ATOMIC_SEQ_CST)) return;
    lock_shared(); /* so that it is in its wait by now */
    unlock_shared();
    pthread_cond_signal(&helper->wake);
}

static int usable_cores(void) {
    if (!PEEK(pool.cores)) POKE(pool.cores, count_cores(MOST_WORKERS));
    return PEEK(pool.cores);
}

/* Signals are for the program's own threads. */
static bool add_helper(void) {
    Helper* helper = &pool.helpers[pool.helper_count + 1];
    pthread_attr_t roomy;
    sigset_t all, earlier;
    helper->state = IDLE, helper->is_asleep = false;
    pthread_cond_init(&helper->wake, NULL);
    pthread_attr_init(&roomy);
    pthread_attr_setstacksize(&roomy, HELPER_STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    const bool has_started = !pthread_create(&helper->thread, &roomy, help, helper);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    pthread_attr_destroy(&roomy);
    pool.helper_count += has_started;
    return has_started;
}

static void return_pool(void) { __atomic_store_n(&pool.is_taken, false, __ATOMIC_RELEASE); }

/* Gives the number of workers. If that is more than one, the pool has to be returned. */
static int take_pool(int wanted) {
    if (wanted < 2 || __atomic_exchange_n(&pool.is_taken, true, __ATOMIC_ACQUIRE)) return 1;
    while (pool.helper_count + 1 < wanted && add_helper()) continue;
    const int workers = (int)least(wanted, pool.helper_count + 1);
    if (workers == 1) return_pool();
    return workers;
}

/* The caller's own `share` must leave nothing undone that no helper has begun. */
static void run_on_pool(int workers, void (*share)(void* job, int worker), void* job) {
    if (workers > 1) pool.share = share, pool.job = job, fegetenv(&pool.float_mode);
    for (int k = 1; k < workers; ++k) tell(&pool.helpers[k], OFFERED);
    share(job, 0);
    for (int k = 1; k < workers; ++k)
        if (!change_state(&pool.helpers[k], OFFERED, IDLE))
            while (!spin_while(&pool.helpers[k], WORKING)) usleep(50);
}

/* A child of fork has none of the threads, and its copy of the arena may be halfway through a launch. */
static void forget_helpers(void) {
    if (pool.is_taken) pool.arena = NULL;
    pool.cores = pool.helper_count = 0;
    pool.is_taken = false;
}

__attribute__((constructor)) static void open_pool(void) { pthread_atfork(NULL, NULL, forget_helpers); }

/* At dlclose and at exit. If a launch is under way, it is an exit, which ends the helpers anyway. */
__attribute__((destructor)) static void close_pool(void) {
    if (__atomic_exchange_n(&pool.is_taken, true, __ATOMIC_ACQUIRE)) return;
    for (int k = 1; k <= pool.helper_count; ++k) tell(&pool.helpers[k], DISMISSED);
    for (int k = 1; k <= pool.helper_count; ++k) pthread_join(pool.helpers[k].thread, NULL);
    free(pool.arena);
}
