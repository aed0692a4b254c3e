; The path of launch/exclusion.py that every launch with atomics takes. It may use Python's objects.
; Each change to the claims is one call, which is atomic without the GIL too.

declare ptr @PyTuple_GetItem(ptr, i64)
declare void @Py_DecRef(ptr)
declare ptr @PyTuple_Pack(i64, ...)
declare ptr @PyLong_FromUnsignedLong($C_ULONG)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyLong_FromVoidPtr(ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare i32 @PyDict_DelItem(ptr, ptr)
declare i64 @PyDict_Size(ptr)

; A built-in function bound to (run, ranges_of, claims, wait). Gives `run(argument)`, with the claim
; (thread, ranges_of, argument) in the dictionary meanwhile, under its `id`. If there are others,
; `wait(claim)` comes first.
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
  br i1 %no_claim, label %failed, label %name
name:
  %key = call ptr @PyLong_FromVoidPtr(ptr %claim)
  %no_key = icmp eq ptr %key, null
  br i1 %no_key, label %done, label %enter
enter:
  %status = call i32 @PyDict_SetItem(ptr %claims, ptr %key, ptr %claim)
  %not_entered = icmp ne i32 %status, 0
  br i1 %not_entered, label %done, label %look
look:
  %count = call i64 @PyDict_Size(ptr %claims)
  %is_alone = icmp eq i64 %count, 1
  br i1 %is_alone, label %execute, label %queue
queue:
  %waited = call ptr @PyObject_CallOneArg(ptr %wait, ptr %claim)
  call void @Py_DecRef(ptr %waited)
  %interrupted = icmp eq ptr %waited, null
  br i1 %interrupted, label %leave, label %execute
execute:
  %outcome = call ptr @PyObject_CallOneArg(ptr %run, ptr %argument)
  br label %leave
leave:
  %given = phi ptr [null, %queue], [%outcome, %execute]
  call i32 @PyDict_DelItem(ptr %claims, ptr %key)
  br label %done
done:
  %result = phi ptr [null, %name], [null, %enter], [%given, %leave]
  call void @Py_DecRef(ptr %key)
  call void @Py_DecRef(ptr %claim)
  ret ptr %result
failed:
  ret ptr null
}
