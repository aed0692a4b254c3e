; Part of each of the other .ll files. source.py explains the records and the shorthands.

; Python's raw allocator takes the GIL while `tracemalloc` runs.
declare ptr @malloc(i64)
declare void @free(ptr)
declare $C_ULONG @PyThread_get_thread_ident()
declare void @PyEval_RestoreThread(ptr)
$CLOCK_DECLARATION

; Monotonic nanoseconds. Needs no GIL.
define internal i64 @now() nounwind {
  $READ_CLOCK
  ret i64 %time
}

; Gives a zeroed worker its scratch memory. False if there is not enough memory.
define internal i1 @allocate_scratch(ptr %worker, ptr %plan) nounwind {
  %bytes = load i64, ptr %plan->scratch_bytes
  %wanted = icmp ne i64 %bytes, 0
  br i1 %wanted, label %allocate, label %nothing
allocate:
  %padded = add i64 %bytes, $SCRATCH_ALIGNMENT
  %allocation = call ptr @malloc(i64 %padded)
  store ptr %allocation, ptr %worker->allocation
  %beyond = getelementptr i8, ptr %allocation, i64 $SCRATCH_ALIGNMENT
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -$SCRATCH_ALIGNMENT)
  store ptr %aligned, ptr %worker->scratch
  %succeeded = icmp ne ptr %allocation, null
  ret i1 %succeeded
nothing:
  ret i1 true
}

define internal void @free_scratch(ptr %worker) nounwind {
  %allocation = load ptr, ptr %worker->allocation
  call void @free(ptr %allocation)
  ret void
}

define internal i64 @divide_up(i64 %dividend, i64 %divisor) nounwind {
  %less = sub i64 %divisor, 1
  %raised = add i64 %dividend, %less
  %quotient = udiv i64 %raised, %divisor
  ret i64 %quotient
}

define internal i1 @on_main_thread(ptr %plan) nounwind {
  %pool = load ptr, ptr %plan->pool
  %main = load $C_ULONG, ptr %pool->main_thread
  %this = call $C_ULONG @PyThread_get_thread_ident()
  %is_main = icmp eq $C_ULONG %this, %main
  ret i1 %is_main
}

define internal void @stop_for_exception(ptr %launch) nounwind {
  store i64 1, ptr %launch->raised
  store atomic i64 1, ptr %launch->stop monotonic, align 8
  ret void
}

; Does nothing if the caller holds the GIL already.
define internal void @take_gil(ptr %launch) nounwind {
  %state = load ptr, ptr %launch->thread_state
  %held = icmp eq ptr %state, null
  br i1 %held, label %done, label %take
take:
  call void @PyEval_RestoreThread(ptr %state)
  store ptr null, ptr %launch->thread_state
  br label %done
done:
  ret void
}

