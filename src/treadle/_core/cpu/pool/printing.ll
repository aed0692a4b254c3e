; Workers append what they print to the launch's buffer, and the caller hands that to printing.py:
; when it is full, now and then, and at the end.

declare ptr @realloc(ptr, i64)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyErr_NoMemory()
declare void @Py_DecRef(ptr)
declare ptr @PyList_New(i64)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)

@object_and_three_int64 = private constant [5 x i8] c"OLLL\00"

; A record is the thread, the site, the count and the values, a word each.
define void @print(ptr %worker, i32 %site, ptr %values, i64 %count, i64 %own_thread) nounwind {
  %first_thread = load i64, ptr %worker->first_thread
  %thread = add i64 %first_thread, %own_thread
  %launch = load ptr, ptr %worker->launch
  %value_bytes = mul i64 %count, 8
  %bytes = add i64 %value_bytes, 24
  call void @lock_output(ptr %launch)
  store i64 1, ptr %launch->has_printed
  %used = load i64, ptr %launch->output_bytes
  %needed = add i64 %used, %bytes
  %buffer = call ptr @room_for_output(ptr %launch, i64 %needed)
  %failed = icmp eq ptr %buffer, null
  br i1 %failed, label %out_of_memory, label %append
append:
  %record = getelementptr i8, ptr %buffer, i64 %used
  %wide_site = sext i32 %site to i64
  store i64 %thread, ptr %record->thread
  store i64 %wide_site, ptr %record->site
  store i64 %count, ptr %record->count
  call void @llvm.memcpy.p0.p0.i64(ptr %record->values, ptr %values, i64 %value_bytes, i1 false)
  store atomic i64 %needed, ptr %launch->output_bytes monotonic, align 8
  store atomic i64 0, ptr %launch->output_lock release, align 8
  call void @wait_while_full(ptr %worker, ptr %launch)
  ret void
out_of_memory:
  store i64 1, ptr %launch->lost_output
  store atomic i64 1, ptr %launch->stop monotonic, align 8
  store atomic i64 0, ptr %launch->output_lock release, align 8
  ret void
}

define internal void @lock_output(ptr %launch) nounwind {
  br label %try
try:
  %held = atomicrmw xchg ptr %launch->output_lock, i64 1 acquire
  %contended = icmp ne i64 %held, 0
  br i1 %contended, label %spin, label %locked
spin:
  $SPIN_HINT
  br label %try
locked:
  ret void
}

; The buffer, with at least this many bytes. Null if there is not enough memory.
define internal ptr @room_for_output(ptr %launch, i64 %needed) nounwind {
  %buffer = load ptr, ptr %launch->output
  %capacity = load i64, ptr %launch->output_capacity
  %fits = icmp ule i64 %needed, %capacity
  br i1 %fits, label %as_it_is, label %grow
as_it_is:
  ret ptr %buffer
grow:
  %doubled = mul i64 %needed, 2
  %grown = call ptr @realloc(ptr %buffer, i64 %doubled)
  %failed = icmp eq ptr %grown, null
  br i1 %failed, label %done, label %keep
keep:
  store ptr %grown, ptr %launch->output
  store i64 %doubled, ptr %launch->output_capacity
  br label %done
done:
  ret ptr %grown
}

; Whether the caller should empty the buffer now.
define internal i1 @output_is_full(ptr %launch) nounwind {
  %plan = load ptr, ptr %launch->plan
  %limit = load i64, ptr %plan->output_limit
  %used = load atomic i64, ptr %launch->output_bytes monotonic, align 8
  %over = icmp ugt i64 %used, %limit
  br i1 %over, label %check_allowed, label %has_room
check_allowed:
  %allowed = call i1 @may_make_room(ptr %launch, ptr %plan)
  ret i1 %allowed
has_room:
  ret i1 false
}

; Any caller may take the GIL until the exit begins. After that, the buffers of some just grow.
define internal i1 @may_make_room(ptr %launch, ptr %plan) nounwind {
  %pool = load ptr, ptr %plan->pool
  %exiting = load atomic i64, ptr %pool->exiting seq_cst, align 8
  %is_early = icmp eq i64 %exiting, 0
  %may_take_gil = load i64, ptr %launch->may_take_gil
  %always = icmp ne i64 %may_take_gil, 0
  %may = or i1 %is_early, %always
  ret i1 %may
}

; Only for the caller. Either it sees that the exit has begun, or the exit sees it among the `writers`, and waits.
define internal void @make_room(ptr %launch) nounwind {
  %plan = load ptr, ptr %launch->plan
  %pool = load ptr, ptr %plan->pool
  %may_take_gil = load i64, ptr %launch->may_take_gil
  %counted = xor i64 %may_take_gil, 1
  atomicrmw add ptr %pool->writers, i64 %counted seq_cst
  %allowed = call i1 @may_make_room(ptr %launch, ptr %plan)
  br i1 %allowed, label %write, label %done
write:
  call void @hand_over_output(ptr %launch, i64 0)
  br label %done
done:
  atomicrmw sub ptr %pool->writers, i64 %counted seq_cst
  ret void
}

define void @make_room_if_full(ptr %launch) nounwind {
  %full = call i1 @output_is_full(ptr %launch)
  br i1 %full, label %empty, label %done
empty:
  call void @make_room(ptr %launch)
  br label %done
done:
  ret void
}

define internal void @wait_while_full(ptr %worker, ptr %launch) nounwind {
  br label %look
look:
  %full = call i1 @output_is_full(ptr %launch)
  br i1 %full, label %check_caller, label %done
check_caller:
  %index = load i64, ptr %worker->index
  %is_caller = icmp eq i64 %index, 0
  br i1 %is_caller, label %empty, label %nap
empty:
  call void @make_room(ptr %launch)
  br label %done
nap:
  %plan = load ptr, ptr %launch->plan
  %pool = load ptr, ptr %plan->pool
  %nap_lock = load ptr, ptr %pool->nap_lock
  call i32 @PyThread_acquire_lock_timed(ptr %nap_lock, i64 $OUTPUT_NAP_MICROSECONDS, i32 0)
  br label %look
done:
  ret void
}

; Only for the caller, which holds the GIL afterwards. An exception that is already set stays the one that is raised.
define void @hand_over_output(ptr %launch, i64 %is_last) nounwind {
  %type = alloca ptr
  %value = alloca ptr
  %traceback = alloca ptr
  call void @take_gil(ptr %launch)
  call void @lock_output(ptr %launch)
  %buffer = load ptr, ptr %launch->output
  %used = atomicrmw xchg ptr %launch->output_bytes, i64 0 monotonic
  store ptr null, ptr %launch->output
  store i64 0, ptr %launch->output_capacity
  store atomic i64 0, ptr %launch->output_lock release, align 8

  call void @PyErr_Fetch(ptr %type, ptr %value, ptr %traceback)
  %state = call ptr @printer_state(ptr %launch)
  %on_print = load ptr, ptr %launch->on_print
  %address = ptrtoint ptr %buffer to i64
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %on_print, ptr @object_and_three_int64, ptr %state, i64 %address, i64 %used, i64 %is_last)
  call void @Py_DecRef(ptr %result)
  call void @free(ptr %buffer)
  %failed = icmp eq ptr %result, null
  br i1 %failed, label %stop, label %check_earlier
stop:
  call void @stop_for_exception(ptr %launch)
  br label %check_earlier
check_earlier:
  %old_type = load ptr, ptr %type
  %had_raised = icmp ne ptr %old_type, null
  br i1 %had_raised, label %restore, label %done
restore:
  %old_value = load ptr, ptr %value
  %old_traceback = load ptr, ptr %traceback
  call void @PyErr_Restore(ptr %old_type, ptr %old_value, ptr %old_traceback)
  br label %done
done:
  ret void
}

; A list in which `on_print` keeps what it likes from call to call. If that cannot be made, the call fails.
define internal ptr @printer_state(ptr %launch) nounwind {
  %state = load ptr, ptr %launch->printer_state
  %is_first = icmp eq ptr %state, null
  br i1 %is_first, label %make, label %as_it_is
as_it_is:
  ret ptr %state
make:
  %made = call ptr @PyList_New(i64 0)
  store ptr %made, ptr %launch->printer_state
  ret ptr %made
}

; After the last worker has finished a launch that printed.
define void @finish_output(ptr %launch) nounwind {
  call void @hand_over_output(ptr %launch, i64 1)
  %state = load ptr, ptr %launch->printer_state
  call void @Py_DecRef(ptr %state)
  %lost = load i64, ptr %launch->lost_output
  %is_incomplete = icmp ne i64 %lost, 0
  br i1 %is_incomplete, label %raise, label %done
raise:
  call ptr @PyErr_NoMemory()
  call void @stop_for_exception(ptr %launch)
  br label %done
done:
  ret void
}
