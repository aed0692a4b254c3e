; A launch as its caller sees it, and the services that kernels call. Those for printing are in printing.ll, and
; the pool's record has their addresses once a task may print.

declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyByteArray_AsString(ptr)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyErr_NoMemory()
declare i32 @PyErr_CheckSignals()
declare ptr @PyEval_SaveThread()
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
@_Py_NoneStruct = external global i8

@object_and_int64 = private constant [3 x i8] c"OL\00"
@one_int64 = private constant [2 x i8] c"L\00"

; Task.run, a built-in Python function of one argument. Returns None or a Fault, or null with an exception set.
define ptr @run(ptr %bound, ptr %block_object) nounwind {
start:
  %launch = alloca [$sizeof_launch x i8], align $CACHE_LINE
  %worker = alloca [$sizeof_worker x i8], align $CACHE_LINE
  %block = call ptr @PyBytes_AsString(ptr %block_object)
  %not_bytes = icmp eq ptr %block, null
  br i1 %not_bytes, label %failed, label %choose
choose:
  %plan_object = call ptr @PyTuple_GetItem(ptr %bound, i64 $BOUND_PLAN)
  %plan = call ptr @PyByteArray_AsString(ptr %plan_object)
  %workers = call i64 @choose_workers(ptr %bound, ptr %plan)
  %no_workers = icmp eq i64 %workers, 0
  br i1 %no_workers, label %failed, label %prepare
prepare:
  call void @llvm.memset.p0.i64(ptr %launch, i8 0, i64 $sizeof_launch, i1 false)
  store ptr %plan, ptr %launch->plan
  store ptr %block, ptr %launch->block
  store ptr %worker, ptr %launch->caller
  store i64 %workers, ptr %launch->workers
  store i64 $NO_FAULT, ptr %launch->fault_thread
  %on_print = call ptr @PyTuple_GetItem(ptr %bound, i64 $BOUND_ON_PRINT)
  store ptr %on_print, ptr %launch->on_print
  call void @llvm.memset.p0.i64(ptr %worker, i8 0, i64 $sizeof_worker, i1 false)
  store ptr @fault, ptr %worker->fault
  store ptr @poll, ptr %worker->poll
  %pool = load ptr, ptr %plan->pool
  %print = load ptr, ptr %pool->print
  store ptr %print, ptr %worker->print
  store i64 $POLL_BUDGET, ptr %worker->budget
  store ptr %launch, ptr %worker->launch
  %has_scratch = call i1 @allocate_scratch(ptr %worker, ptr %plan)
  br i1 %has_scratch, label %dispatch, label %out_of_memory
dispatch:
  %alone = icmp eq i64 %workers, 1
  br i1 %alone, label %serial, label %parallel
serial:
  store i64 1, ptr %launch->may_take_gil
  %serial_time = call i64 @run_serial(ptr %worker, ptr %launch, ptr %plan)
  br label %finish
parallel:
  ; Python would end a daemon thread that asked for the GIL at exit, while helpers still use the launch on its stack.
  %is_main = call i1 @on_main_thread(ptr %plan)
  %may_take_gil = zext i1 %is_main to i64
  store i64 %may_take_gil, ptr %launch->may_take_gil
  %run_parallel = load ptr, ptr %pool->run_parallel
  %parallel_time = call i64 %run_parallel(ptr %worker, ptr %launch, ptr %plan)
  br label %finish
finish:
  %work = phi i64 [%serial_time, %serial], [%parallel_time, %parallel]
  call void @free_scratch(ptr %worker)
  call void @take_gil(ptr %launch)
  %has_printed = load i64, ptr %launch->has_printed
  %is_silent = icmp eq i64 %has_printed, 0
  br i1 %is_silent, label %check_raised, label %write
write:
  %finish_output = load ptr, ptr %pool->finish_output
  call void %finish_output(ptr %launch)
  br label %check_raised
check_raised:
  %raised = load i64, ptr %launch->raised
  %has_raised = icmp ne i64 %raised, 0
  br i1 %has_raised, label %failed, label %learn
learn:
  store atomic i64 %work, ptr %plan->work monotonic, align 8
  %fault_thread = load i64, ptr %launch->fault_thread
  %clean = icmp eq i64 %fault_thread, $NO_FAULT
  br i1 %clean, label %succeeded, label %faulted
succeeded:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
faulted:
  %make_fault = call ptr @PyTuple_GetItem(ptr %bound, i64 $BOUND_MAKE_FAULT)
  %record = ptrtoint ptr %launch->fault_thread to i64
  %fault = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %make_fault, ptr @one_int64, i64 %record)
  ret ptr %fault
out_of_memory:
  call ptr @PyErr_NoMemory()
  br label %failed
failed:
  ret ptr null
}

; As many workers as the work pays for, the caller included, with their threads started. 0 if Python raised.
define internal i64 @choose_workers(ptr %bound, ptr %plan) nounwind {
  %work = load atomic i64, ptr %plan->work monotonic, align 8
  %price = load i64, ptr %plan->work_per_worker
  %paid_for = udiv i64 %work, %price
  %allowed = load i64, ptr %plan->max_workers
  %fewer = call i64 @llvm.umin.i64(i64 %paid_for, i64 %allowed)
  %workers = call i64 @llvm.umax.i64(i64 %fewer, i64 1)
  %wanted = sub i64 %workers, 1
  %pool = load ptr, ptr %plan->pool
  %helpers = load atomic i64, ptr %pool->helpers acquire, align 8
  %enough = icmp uge i64 %helpers, %wanted
  br i1 %enough, label %ready, label %grow
ready:
  ret i64 %workers
grow:
  %start = call ptr @PyTuple_GetItem(ptr %bound, i64 $BOUND_START_HELPERS)
  %cache = call ptr @PyTuple_GetItem(ptr %bound, i64 $BOUND_CACHE)
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %start, ptr @object_and_int64, ptr %cache, i64 %wanted)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %failed, label %grown
grown:
  call void @Py_DecRef(ptr %result)
  ; The system may have refused some of the threads.
  %started = load atomic i64, ptr %pool->helpers acquire, align 8
  %available = add i64 %started, 1
  %granted = call i64 @llvm.umin.i64(i64 %available, i64 %workers)
  ret i64 %granted
failed:
  ret i64 0
}

; Runs the whole launch on the calling thread, in order. Returns the plan's next `work`.
; The slices never depend on timing, so a kernel that sums per chunk gets the same bits every time.
define internal i64 @run_serial(ptr %worker, ptr %launch, ptr %plan) nounwind {
start:
  %entry = load ptr, ptr %plan->entry
  %block = load ptr, ptr %launch->block
  %total = load i64, ptr %plan->total
  %slice = load i64, ptr %plan->slice
  %expected = load atomic i64, ptr %plan->work monotonic, align 8
  %long = icmp ugt i64 %expected, $WORK_UNDER_GIL
  %learns = load i64, ptr %plan->learns
  %timed = icmp ne i64 %learns, 0
  br i1 %timed, label %start_clock, label %next
start_clock:
  %started = call i64 @now()
  br label %next
next:
  %begin = phi i64 [0, %start], [0, %start_clock], [%end, %execute]
  %start_time = phi i64 [0, %start], [%started, %start_clock], [%start_time, %execute]
  %more = icmp ult i64 %begin, %total
  br i1 %more, label %cut, label %done
cut:
  %unclipped = add i64 %begin, %slice
  %end = call i64 @llvm.umin.i64(i64 %unclipped, i64 %total)
  store i64 %begin, ptr %worker->chunk_begin
  store i64 %end, ptr %worker->chunk_end
  %later = icmp ne i64 %begin, 0
  %polls = or i1 %long, %later
  br i1 %polls, label %ask, label %execute
ask:
  %answer = call i32 @poll(ptr %worker)
  %stop = icmp ne i32 %answer, 0
  br i1 %stop, label %done, label %execute
execute:
  call void %entry(ptr %worker, ptr %block, i64 %begin, i64 %end)
  br label %next
done:
  br i1 %timed, label %measured, label %estimated
measured:
  %end_time = call i64 @now()
  %elapsed = sub i64 %end_time, %start_time
  ret i64 %elapsed
estimated:
  ret i64 %expected
}

; Keeps the first fault of the lowest thread.
define internal void @fault(ptr %worker, i32 %site, i64 %own_thread, ptr %values) nounwind {
  %launch = load ptr, ptr %worker->launch
  %first_thread = load i64, ptr %worker->first_thread
  %plain_thread = add i64 %first_thread, %own_thread
  %last_value = getelementptr i64, ptr %values, i64 $LAST_FAULT_VALUE
  %mark = load i64, ptr %last_value
  %is_mild = icmp eq i64 %mark, $MILD
  %rank = select i1 %is_mild, i64 $MILD_THREADS, i64 0
  %thread = add i64 %plain_thread, %rank
  br label %compare
compare:
  %seen = load atomic i64, ptr %launch->fault_thread monotonic, align 8
  %may_be_lower = icmp slt i64 %thread, %seen
  br i1 %may_be_lower, label %lock, label %done
lock:
  %held = atomicrmw xchg ptr %launch->fault_lock, i64 1 acquire
  %contended = icmp ne i64 %held, 0
  br i1 %contended, label %compare, label %locked
locked:
  %lowest = load atomic i64, ptr %launch->fault_thread monotonic, align 8
  %first = icmp sge i64 %lowest, $MILD_THREADS
  br i1 %first, label %note_time, label %compare_again
note_time:
  %time = call i64 @now()
  store i64 %time, ptr %launch->first_fault_time
  br label %record
compare_again:
  %lower = icmp slt i64 %thread, %lowest
  br i1 %lower, label %record, label %unlock
record:
  %wide_site = sext i32 %site to i64
  store i64 %wide_site, ptr %launch->fault_site
  call void @llvm.memcpy.p0.p0.i64(ptr %launch->fault_values, ptr %values, i64 $FAULT_VALUE_BYTES, i1 false)
  store atomic i64 %thread, ptr %launch->fault_thread release, align 8
  br label %unlock
unlock:
  store atomic i64 0, ptr %launch->fault_lock release, align 8
  br label %done
done:
  ret void
}

; Nonzero if the worker must abandon its chunk. Called by kernels inside loops, and by the pool before each chunk.
define internal i32 @poll(ptr %worker) nounwind {
  store i64 $POLL_BUDGET, ptr %worker->budget
  %launch = load ptr, ptr %worker->launch
  %time = call i64 @now()
  %index = load i64, ptr %worker->index
  %is_caller = icmp eq i64 %index, 0
  br i1 %is_caller, label %python, label %check_stop
python:
  call void @attend_to_python(ptr %launch, i64 %time)
  br label %check_stop
check_stop:
  %stop = load atomic i64, ptr %launch->stop monotonic, align 8
  %stopped = icmp ne i64 %stop, 0
  br i1 %stopped, label %abandon, label %check_fault
check_fault:
  %lowest = load atomic i64, ptr %launch->fault_thread acquire, align 8
  %clean = icmp sge i64 %lowest, $MILD_THREADS
  br i1 %clean, label %carry_on, label %check_grace
check_grace:
  ; A chunk that may hold a lower fault gets a period of grace of its own, so that a long launch still finds the lowest.
  %begin = load i64, ptr %worker->chunk_begin
  %above = icmp sgt i64 %begin, %lowest
  %fault_time = load i64, ptr %launch->first_fault_time
  %chunk_time = load i64, ptr %worker->chunk_start_time
  %later_time = call i64 @llvm.smax.i64(i64 %fault_time, i64 %chunk_time)
  %since = select i1 %above, i64 %fault_time, i64 %later_time
  %waited = sub i64 %time, %since
  %overdue = icmp sgt i64 %waited, $FAULT_GRACE
  br i1 %overdue, label %check_stuck, label %carry_on
check_stuck:
  ; If even a chunk below the fault does not end, the others there probably will not either.
  %end = load i64, ptr %worker->chunk_end
  %below = icmp sle i64 %end, %lowest
  br i1 %below, label %stop_all, label %abandon
stop_all:
  store atomic i64 1, ptr %launch->stop monotonic, align 8
  br label %abandon
abandon:
  ret i32 1
carry_on:
  ret i32 0
}

; Lets other Python threads run, makes room for output, and now and then writes output and runs signal handlers.
define internal void @attend_to_python(ptr %launch, i64 %time) nounwind {
  %plan = load ptr, ptr %launch->plan
  %pool = load ptr, ptr %plan->pool
  %printed = load atomic i64, ptr %launch->output_bytes monotonic, align 8
  %has_output = icmp ne i64 %printed, 0
  br i1 %has_output, label %empty, label %check_gil
empty:
  %make_room_if_full = load ptr, ptr %pool->make_room_if_full
  call void %make_room_if_full(ptr %launch)
  br label %check_gil
check_gil:
  %state = load ptr, ptr %launch->thread_state
  %holds_gil = icmp eq ptr %state, null
  br i1 %holds_gil, label %release, label %check_due
check_due:
  %due_time = load i64, ptr %launch->next_signal_check
  %due = icmp sge i64 %time, %due_time
  br i1 %due, label %check_thread, label %done
check_thread:
  ; Only the main thread has signals.
  %is_main = call i1 @on_main_thread(ptr %plan)
  %raised = load i64, ptr %launch->raised
  %not_raised = icmp eq i64 %raised, 0
  %listens = and i1 %is_main, %not_raised
  br i1 %listens, label %check_signals, label %done
check_signals:
  call void @take_gil(ptr %launch)
  %status = call i32 @PyErr_CheckSignals()
  %handler_raised = icmp ne i32 %status, 0
  br i1 %handler_raised, label %interrupted, label %check_output
check_output:
  %output_bytes = load atomic i64, ptr %launch->output_bytes monotonic, align 8
  %is_silent = icmp eq i64 %output_bytes, 0
  br i1 %is_silent, label %release, label %write
write:
  %hand_over_output = load ptr, ptr %pool->hand_over_output
  call void %hand_over_output(ptr %launch, i64 0)
  br label %release
interrupted:
  call void @stop_for_exception(ptr %launch)
  br label %release
release:
  %saved = call ptr @PyEval_SaveThread()
  store ptr %saved, ptr %launch->thread_state
  %next_time = add i64 %time, $SIGNAL_INTERVAL
  store i64 %next_time, ptr %launch->next_signal_check
  br label %done
done:
  ret void
}
