; The path of launch/exclusion.py that every launch with atomics takes. It holds the GIL.

declare ptr @PyTuple_GetItem(ptr, i64)
declare void @Py_DecRef(ptr)
declare ptr @PyTuple_Pack(i64, ...)
declare ptr @PyLong_FromUnsignedLong($C_ULONG)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare i32 @PyList_Append(ptr, ptr)
declare i64 @PyList_Size(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare i32 @PyList_SetSlice(ptr, i64, i64, ptr)

; A built-in function bound to (run, ranges_of, claims, wait). Gives `run(argument)`, with the claim
; (thread, ranges_of, argument) in the list meanwhile. If there are others in it, `wait(claim)` comes first.
define ptr @run_in_turn(ptr %bound, ptr %argument) nounwind {
start:
  %run = call ptr @PyTuple_GetItem(ptr %bound, i64 0)
  %ranges_of = call ptr @PyTuple_GetItem(ptr %bound, i64 1)
  %claims = call ptr @PyTuple_GetItem(ptr %bound, i64 2)
  %wait = call ptr @PyTuple_GetItem(ptr %bound, i64 3)
  %identity = call $C_ULONG @PyThread_get_thread_ident()
  %thread = call ptr @PyLong_FromUnsignedLong($C_ULONG %identity)
  %no_thread = icmp eq ptr %thread, null
  br i1 %no_thread, label %failed, label %make
make:
  %claim = call ptr (i64, ...) @PyTuple_Pack(i64 3, ptr %thread, ptr %ranges_of, ptr %argument)
  call void @Py_DecRef(ptr %thread)
  %no_claim = icmp eq ptr %claim, null
  br i1 %no_claim, label %failed, label %enter
enter:
  %status = call i32 @PyList_Append(ptr %claims, ptr %claim)
  call void @Py_DecRef(ptr %claim)
  %not_entered = icmp ne i32 %status, 0
  br i1 %not_entered, label %failed, label %look
look:
  %count = call i64 @PyList_Size(ptr %claims)
  %is_alone = icmp eq i64 %count, 1
  br i1 %is_alone, label %execute, label %queue
queue:
  %waited = call ptr @PyObject_CallOneArg(ptr %wait, ptr %claim)
  call void @Py_DecRef(ptr %waited)
  %interrupted = icmp eq ptr %waited, null
  br i1 %interrupted, label %find, label %execute
execute:
  %outcome = call ptr @PyObject_CallOneArg(ptr %run, ptr %argument)
  br label %find
find:
  %result = phi ptr [null, %queue], [%outcome, %execute], [%result, %find]
  %position = phi i64 [0, %queue], [0, %execute], [%following, %find]
  %following = add i64 %position, 1
  %entry = call ptr @PyList_GetItem(ptr %claims, i64 %position)
  %is_own = icmp eq ptr %entry, %claim
  br i1 %is_own, label %leave, label %find
leave:
  call i32 @PyList_SetSlice(ptr %claims, i64 %position, i64 %following, ptr null)
  ret ptr %result
failed:
  ret ptr null
}
