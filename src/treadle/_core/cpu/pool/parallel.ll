; Helper threads, and how a launch is shared with them.
;
; The range of threads is cut into one contiguous part for each worker, so a worker meets the same data in every
; launch and finds it in its own cache. Each part has a cursor from which chunks are claimed. A worker that finishes
; its part goes on to the next ones, so the caller alone does everything, in order, if no helper turns up.
;
; No launch owns the pool. A caller offers its launch to each helper that is free, and at the end takes back the offers
; that were not taken up.

declare ptr @PyThread_allocate_lock()
declare void @PyThread_free_lock(ptr)
declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare $C_ULONG @PyThread_start_new_thread(ptr, ptr)
declare i32 @$YIELD()

; Grows the pool to %wanted helpers, or as far as the system allows. The caller holds a lock, and no Python code runs
; here, so neither another thread nor Ctrl-C can find a helper half started.
define void @start_helpers(ptr %pool, i64 %wanted, i64 %cores) nounwind {
  store ptr @run_parallel, ptr %pool->run_parallel
  %old_nap_lock = load ptr, ptr %pool->nap_lock
  %first_time = icmp eq ptr %old_nap_lock, null
  br i1 %first_time, label %make_nap_lock, label %next
make_nap_lock:
  %nap_lock = call ptr @new_held_lock()
  store ptr %nap_lock, ptr %pool->nap_lock
  %no_nap_lock = icmp eq ptr %nap_lock, null
  br i1 %no_nap_lock, label %done, label %next
next:
  %helpers = load i64, ptr %pool->helpers
  %more = icmp ult i64 %helpers, %wanted
  br i1 %more, label %make_lock, label %done
make_lock:
  %wake_lock = call ptr @new_held_lock()
  %no_lock = icmp eq ptr %wake_lock, null
  br i1 %no_lock, label %done, label %start
start:
  %index = add i64 %helpers, 1
  %slot = call ptr @slot_of(ptr %pool, i64 %index)
  store i64 %index, ptr %slot->index
  store ptr %pool, ptr %slot->pool
  store ptr %wake_lock, ptr %slot->wake_lock
  ; A helper without a core of its own would spin on one that has work to do.
  %has_core = icmp ult i64 %index, %cores
  %spin_time = select i1 %has_core, i64 $SPIN_TIME, i64 0
  store i64 %spin_time, ptr %slot->spin_time
  %thread = call $C_ULONG @PyThread_start_new_thread(ptr @helper_main, ptr %slot)
  %refused = icmp eq $C_ULONG %thread, -1
  br i1 %refused, label %give_up, label %started
started:
  store atomic i64 %index, ptr %pool->helpers release, align 8
  br label %next
give_up:
  call void @PyThread_free_lock(ptr %wake_lock)
  br label %done
done:
  ret void
}

define internal ptr @new_held_lock() nounwind {
  %lock = call ptr @PyThread_allocate_lock()
  %failed = icmp eq ptr %lock, null
  br i1 %failed, label %done, label %hold
hold:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %done
done:
  ret ptr %lock
}

define internal ptr @slot_of(ptr %pool, i64 %index) nounwind {
  %slots = load ptr, ptr %pool->slots
  %slot = getelementptr [$SLOT_STRIDE x i8], ptr %slots, i64 %index
  ret ptr %slot
}

; ---- The caller ----

; Returns the time that all workers together were busy.
define internal i64 @run_parallel(ptr %worker, ptr %launch, ptr %plan) nounwind {
  %workers = load i64, ptr %launch->workers
  %cursor_bytes = mul i64 %workers, $CACHE_LINE
  %cursors = alloca i8, i64 %cursor_bytes, align $CACHE_LINE
  call void @llvm.memset.p0.i64(ptr %cursors, i8 0, i64 %cursor_bytes, i1 false)
  store ptr %cursors, ptr %launch->cursors
  call void @save_float_mode(ptr %launch->float_mode)
  store i64 1, ptr %worker->shared

  ; Chunks are short enough to even out uneven threads, and long enough to hide the cost of claiming them.
  %work = load atomic i64, ptr %plan->work monotonic, align 8
  %for_balance = mul i64 %workers, $CHUNKS_PER_WORKER
  %affordable = udiv i64 %work, $SHORTEST_CHUNK
  %balanced = call i64 @llvm.umin.i64(i64 %for_balance, i64 %affordable)
  %needed = udiv i64 %work, $LONGEST_CHUNK
  %wanted = call i64 @llvm.umax.i64(i64 %balanced, i64 %needed)
  %chunks = call i64 @llvm.umax.i64(i64 %wanted, i64 %workers)
  %chunk_length = call i64 @piece_length(ptr %plan, i64 %chunks)
  store i64 %chunk_length, ptr %launch->chunk_length
  %part_length = call i64 @piece_length(ptr %plan, i64 %workers)
  store i64 %part_length, ptr %launch->part_length

  %pool = load ptr, ptr %plan->pool
  call void @offer(ptr %launch, ptr %pool)
  call void @run_chunks(ptr %worker, ptr %launch, ptr %plan)
  call void @withdraw(ptr %worker, ptr %launch, ptr %pool)
  %busy_time = load i64, ptr %launch->busy_time
  ret i64 %busy_time
}

; The multiple of the grain that cuts the launch into at most this many pieces.
define internal i64 @piece_length(ptr %plan, i64 %pieces) nounwind {
  %total = load i64, ptr %plan->total
  %grain = load i64, ptr %plan->grain
  %grains = call i64 @divide_up(i64 %total, i64 %grain)
  %grains_each = call i64 @divide_up(i64 %grains, i64 %pieces)
  %length = mul i64 %grains_each, %grain
  ret i64 %length
}

; Offers the launch to its helpers, and notes whether another launch has any of them.
define internal void @offer(ptr %launch, ptr %pool) nounwind {
start:
  %job = ptrtoint ptr %launch to i64
  %workers = load i64, ptr %launch->workers
  store i64 0, ptr %launch->short_handed
  br label %try
try:
  %index = phi i64 [1, %start], [%following, %next]
  %slot = call ptr @slot_of(ptr %pool, i64 %index)
  %exchange = cmpxchg ptr %slot->job, i64 0, i64 %job seq_cst seq_cst
  %offered = extractvalue {i64, i1} %exchange, 1
  br i1 %offered, label %check_asleep, label %occupied
check_asleep:
  %asleep = atomicrmw xchg ptr %slot->asleep, i64 0 seq_cst
  %was_asleep = icmp ne i64 %asleep, 0
  br i1 %was_asleep, label %wake, label %next
wake:
  %wake_lock = load ptr, ptr %slot->wake_lock
  call void @PyThread_release_lock(ptr %wake_lock)
  br label %next
occupied:
  %found = extractvalue {i64, i1} %exchange, 0
  %owner = and i64 %found, -2
  %ours = icmp eq i64 %owner, %job
  br i1 %ours, label %next, label %missed
missed:
  store i64 1, ptr %launch->short_handed
  br label %next
next:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, %workers
  br i1 %more, label %try, label %done
done:
  ret void
}

; Takes back the offers that are still open, and waits for the helpers that are in their last chunk.
define internal void @withdraw(ptr %worker, ptr %launch, ptr %pool) nounwind {
start:
  %job = ptrtoint ptr %launch to i64
  %begun = add i64 %job, 1
  %workers = load i64, ptr %launch->workers
  %poll = load ptr, ptr %worker->poll
  %start_time = call i64 @now()
  ; With no chunk of its own, the caller's polls must not judge one to be stuck.
  store i64 $NO_FAULT, ptr %worker->chunk_end
  br label %try
try:
  %index = phi i64 [1, %start], [%following, %next]
  %slot = call ptr @slot_of(ptr %pool, i64 %index)
  cmpxchg ptr %slot->job, i64 %job, i64 0 seq_cst seq_cst
  br label %look
look:
  %state = load atomic i64, ptr %slot->job acquire, align 8
  %running = icmp eq i64 %state, %begun
  br i1 %running, label %wait, label %next
wait:
  $SPIN_HINT
  %time = call i64 @now()
  %waited = sub i64 %time, %start_time
  %spin_time = load i64, ptr %slot->spin_time
  %spins = icmp slt i64 %waited, %spin_time
  br i1 %spins, label %look, label %nap
nap:
  ; Naps grow with the wait, which makes it at most a sixteenth longer. The poll is for Ctrl-C.
  call i32 %poll(ptr %worker)
  %fraction = udiv i64 %waited, 16
  %is_too_short = icmp ult i64 %fraction, $TIMER_TICK
  br i1 %is_too_short, label %give_way, label %sleep
give_way:
  call i32 @$YIELD()
  br label %look
sleep:
  %nanoseconds = call i64 @llvm.umin.i64(i64 %fraction, i64 $LONGEST_NAP)
  %microseconds = call i64 @divide_up(i64 %nanoseconds, i64 1000)
  %nap_lock = load ptr, ptr %pool->nap_lock
  call i32 @PyThread_acquire_lock_timed(ptr %nap_lock, i64 %microseconds, i32 0)
  br label %look
next:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, %workers
  br i1 %more, label %try, label %done
done:
  ret void
}

; ---- Every worker ----

; Claims and runs chunks until every part is used up, starting with the worker's own.
define internal void @run_chunks(ptr %worker, ptr %launch, ptr %plan) nounwind {
start:
  %start_time = call i64 @now()
  %entry = load ptr, ptr %plan->entry
  %total = load i64, ptr %plan->total
  %pool = load ptr, ptr %plan->pool
  %workers = load i64, ptr %launch->workers
  %part_length = load i64, ptr %launch->part_length
  %chunk_length = load i64, ptr %launch->chunk_length
  %cursors = load ptr, ptr %launch->cursors
  %poll = load ptr, ptr %worker->poll
  %index = load i64, ptr %worker->index
  %is_caller = icmp eq i64 %index, 0
  %blocks = load ptr, ptr %launch->block
  %block_stride = load i64, ptr %plan->block_stride
  %block_offset = mul i64 %index, %block_stride
  %block = getelementptr i8, ptr %blocks, i64 %block_offset
  br label %enter_part
enter_part:
  %part = phi i64 [%index, %start], [%following, %next_part]
  %cursor = getelementptr [$CACHE_LINE x i8], ptr %cursors, i64 %part
  %part_begin = mul i64 %part, %part_length
  %part_unclipped = add i64 %part_begin, %part_length
  %part_end = call i64 @llvm.umin.i64(i64 %part_unclipped, i64 %total)
  br label %claim
claim:
  %offset = atomicrmw add ptr %cursor, i64 %chunk_length monotonic
  %begin = add i64 %part_begin, %offset
  %claimed = icmp ult i64 %begin, %part_end
  br i1 %claimed, label %ask, label %next_part
ask:
  %unclipped = add i64 %begin, %chunk_length
  %end = call i64 @llvm.umin.i64(i64 %unclipped, i64 %part_end)
  store i64 %begin, ptr %worker->chunk_begin
  store i64 %end, ptr %worker->chunk_end
  %chunk_time = call i64 @now()
  store i64 %chunk_time, ptr %worker->chunk_start_time
  %answer = call i32 %poll(ptr %worker)
  %abandon = icmp ne i32 %answer, 0
  br i1 %abandon, label %next_part, label %execute
execute:
  call void %entry(ptr %worker, ptr %block, i64 %begin, i64 %end)
  br i1 %is_caller, label %check_helpers, label %claim
check_helpers:
  %short_handed = load i64, ptr %launch->short_handed
  %wants_more = icmp ne i64 %short_handed, 0
  br i1 %wants_more, label %offer_again, label %claim
offer_again:
  call void @offer(ptr %launch, ptr %pool)
  br label %claim
next_part:
  %after = add i64 %part, 1
  %wraps = icmp eq i64 %after, %workers
  %following = select i1 %wraps, i64 0, i64 %after
  %all_seen = icmp eq i64 %following, %index
  br i1 %all_seen, label %done, label %enter_part
done:
  %end_time = call i64 @now()
  %elapsed = sub i64 %end_time, %start_time
  atomicrmw add ptr %launch->busy_time, i64 %elapsed monotonic
  ret void
}

; ---- The helpers ----

; A helper never touches a Python object or the GIL, and lives until the process ends.
define internal void @helper_main(ptr %slot) nounwind {
  br label %idle
idle:
  %job = call i64 @await_offer(ptr %slot)
  %begun = add i64 %job, 1
  %exchange = cmpxchg ptr %slot->job, i64 %job, i64 %begun seq_cst seq_cst
  %accepted = extractvalue {i64, i1} %exchange, 1
  br i1 %accepted, label %work, label %idle
work:
  %launch = inttoptr i64 %job to ptr
  call void @help(ptr %slot, ptr %launch)
  ; After this store the launch may be gone.
  store atomic i64 0, ptr %slot->job release, align 8
  br label %idle
}

; Spins for a while and then sleeps, until the slot holds a launch.
define internal i64 @await_offer(ptr %slot) nounwind {
  %spin_time = load i64, ptr %slot->spin_time
  %wake_lock = load ptr, ptr %slot->wake_lock
  br label %awake
awake:
  %start_time = call i64 @now()
  br label %look
look:
  %job = load atomic i64, ptr %slot->job monotonic, align 8
  %empty = icmp eq i64 %job, 0
  br i1 %empty, label %spin, label %found
spin:
  $SPIN_HINT
  %time = call i64 @now()
  %waited = sub i64 %time, %start_time
  %spins = icmp slt i64 %waited, %spin_time
  br i1 %spins, label %look, label %check_replay
check_replay:
  ; A replay knows how soon it will want helpers again.
  %pool = load ptr, ptr %slot->pool
  %awake_until = load atomic i64, ptr %pool->awake_until monotonic, align 8
  %is_wanted = icmp slt i64 %time, %awake_until
  %has_core = icmp ne i64 %spin_time, 0
  %stays = and i1 %is_wanted, %has_core
  br i1 %stays, label %look, label %announce
announce:
  ; Either this load sees an offer, or the caller that makes it sees `asleep`.
  store atomic i64 1, ptr %slot->asleep seq_cst, align 8
  %late_job = load atomic i64, ptr %slot->job seq_cst, align 8
  %still_empty = icmp eq i64 %late_job, 0
  br i1 %still_empty, label %sleep, label %retract
retract:
  ; If a caller cleared `asleep` first then it releases the lock, and that release has to be used up.
  %asleep = atomicrmw xchg ptr %slot->asleep, i64 0 seq_cst
  %being_woken = icmp eq i64 %asleep, 0
  br i1 %being_woken, label %sleep, label %awake
sleep:
  call i32 @PyThread_acquire_lock(ptr %wake_lock, i32 1)
  br label %awake
found:
  ret i64 %job
}

; A helper that cannot get its scratch memory leaves the work to the others.
define internal void @help(ptr %slot, ptr %launch) nounwind {
  %worker = alloca [$sizeof_worker x i8], align $CACHE_LINE
  call void @llvm.memset.p0.i64(ptr %worker, i8 0, i64 $sizeof_worker, i1 false)
  call void @set_float_mode(ptr %launch->float_mode)
  %caller = load ptr, ptr %launch->caller
  call void @llvm.memcpy.p0.p0.i64(ptr %worker, ptr %caller, i64 $SERVICE_BYTES, i1 false)
  store i64 1, ptr %worker->shared
  store ptr %launch, ptr %worker->launch
  %index = load i64, ptr %slot->index
  store i64 %index, ptr %worker->index
  %plan = load ptr, ptr %launch->plan
  %has_scratch = call i1 @allocate_scratch(ptr %worker, ptr %plan)
  br i1 %has_scratch, label %work, label %done
work:
  call void @run_chunks(ptr %worker, ptr %launch, ptr %plan)
  call void @free_scratch(ptr %worker)
  br label %done
done:
  ret void
}

define internal void @save_float_mode(ptr %mode) nounwind {
  $SAVE_FLOAT_MODE
  ret void
}

define internal void @set_float_mode(ptr %mode) nounwind {
  $SET_FLOAT_MODE
  ret void
}
