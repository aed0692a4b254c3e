; Runs the instructions that replay.py writes. The GIL is held, except inside long launches and between iterations.

declare ptr @PyObject_CallOneArg(ptr, ptr)
declare i32 @PyErr_CheckSignals()
declare ptr @PyEval_SaveThread()
declare void @Py_DecRef(ptr)
@_Py_NoneStruct = external global i8

; Returns early if a Python exception is set. `timings` is null, or has a record for each instruction.
define void @replay(ptr %code, ptr %timings) nounwind {
start:
  %position = alloca i64
  %next_turn = alloca i64
  store i64 0, ptr %position
  store i64 0, ptr %next_turn
  br label %fetch
fetch:
  %index = load i64, ptr %position
  %following = add i64 %index, 1
  store i64 %following, ptr %position
  %instruction = getelementptr [$sizeof_instruction x i8], ptr %code, i64 %index
  %operation = load i64, ptr %instruction->operation
  %first = load ptr, ptr %instruction->first
  %second = load ptr, ptr %instruction->second
  %third = load ptr, ptr %instruction->third
  switch i64 %operation, label %done [
    i64 $OPERATION_CALL, label %call
    i64 $OPERATION_JUMP_UNLESS, label %test
    i64 $OPERATION_JUMP, label %jump
  ]
call:
  %is_timed = icmp ne ptr %timings, null
  br i1 %is_timed, label %timed_call, label %plain_call
plain_call:
  %called = call i1 @call_step(ptr %first, ptr %second, ptr %third)
  br i1 %called, label %check_signals, label %done
timed_call:
  %start_time = call i64 @now()
  %succeeded = call i1 @call_step(ptr %first, ptr %second, ptr %third)
  %timing = getelementptr [$sizeof_timing x i8], ptr %timings, i64 %index
  call void @add_time(ptr %timing, ptr %instruction, i64 %start_time)
  br i1 %succeeded, label %check_signals, label %done
test:
  %condition = load volatile i32, ptr %second, align 1
  %holds = icmp ne i32 %condition, 0
  br i1 %holds, label %fetch, label %jump
jump:
  %target = ptrtoint ptr %first to i64
  store i64 %target, ptr %position
  %backward = icmp ule i64 %target, %index
  br i1 %backward, label %iterate, label %fetch
iterate:
  call void @let_others_run(ptr %next_turn)
  br label %check_signals
check_signals:
  %status = call i32 @PyErr_CheckSignals()
  %interrupted = icmp ne i32 %status, 0
  br i1 %interrupted, label %done, label %fetch
done:
  ret void
}

; A launch that had helpers was more work than its duration shows.
define internal void @add_time(ptr %timing, ptr %instruction, i64 %start_time) nounwind {
start:
  %end_time = call i64 @now()
  %elapsed = sub i64 %end_time, %start_time
  %work_address = load ptr, ptr %instruction->work
  %knows_work = icmp ne ptr %work_address, null
  br i1 %knows_work, label %ask, label %add
ask:
  %measured = load atomic i64, ptr %work_address monotonic, align 8
  br label %add
add:
  %work = phi i64 [%elapsed, %start], [%measured, %ask]
  %nanoseconds = load i64, ptr %timing->nanoseconds
  %more_time = add i64 %nanoseconds, %work
  store i64 %more_time, ptr %timing->nanoseconds
  %runs = load i64, ptr %timing->runs
  %more_runs = add i64 %runs, 1
  store i64 %more_runs, ptr %timing->runs
  ret void
}

; False if Python raised.
define internal i1 @call_step(ptr %function, ptr %argument, ptr %on_result) nounwind {
start:
  %result = call ptr @PyObject_CallOneArg(ptr %function, ptr %argument)
  %raised = icmp eq ptr %result, null
  %no_result = icmp eq ptr %result, @_Py_NoneStruct
  %no_handler = icmp eq ptr %on_result, @_Py_NoneStruct
  %nothing_to_do = or i1 %no_result, %no_handler
  %finished = or i1 %raised, %nothing_to_do
  br i1 %finished, label %done, label %handle
handle:
  %handled = call ptr @PyObject_CallOneArg(ptr %on_result, ptr %result)
  call void @Py_DecRef(ptr %result)
  br label %done
done:
  %last = phi ptr [%result, %start], [%handled, %handle]
  call void @Py_DecRef(ptr %last)
  %succeeded = icmp ne ptr %last, null
  ret i1 %succeeded
}

; A loop of small launches would otherwise keep the GIL from the other Python threads.
define internal void @let_others_run(ptr %next_turn) nounwind {
  %time = call i64 @now()
  %due_time = load i64, ptr %next_turn
  %due = icmp sge i64 %time, %due_time
  br i1 %due, label %check_first, label %done
check_first:
  %first_iteration = icmp eq i64 %due_time, 0
  br i1 %first_iteration, label %schedule, label %give_way
give_way:
  %state = call ptr @PyEval_SaveThread()
  call void @PyEval_RestoreThread(ptr %state)
  br label %schedule
schedule:
  %resumed = call i64 @now()
  %next_time = add i64 %resumed, $GIL_TURN
  store i64 %next_time, ptr %next_turn
  br label %done
done:
  ret void
}
