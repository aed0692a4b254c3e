; Runs a schedule: stages one after another, and the pieces of a stage on any workers. See stages.py.
;
; Both entries are kernels in the sense of abi.py. A whole schedule is one launch of `run_stages` on its caller, and
; each stage that has helpers shares that launch with them as parallel.ll does for any kernel. So helpers see the
; schedule's memory only between `offer` and `withdraw`, and one that is not running when a stage begins holds up nothing.

; Threads are stages.
define void @run_stages(ptr %worker, ptr %stages, i64 %begin, i64 %end) nounwind {
start:
  %launch = load ptr, ptr %worker->launch
  %own_plan = load ptr, ptr %launch->plan
  br label %next
next:
  %index = phi i64 [%begin, %start], [%following, %finished]
  %stage = getelementptr [$sizeof_stage x i8], ptr %stages, i64 %index
  %plan = load ptr, ptr %stage->plan
  %pieces = load ptr, ptr %stage->pieces
  %is_single = icmp eq ptr %plan, null
  br i1 %is_single, label %single, label %shared
single:
  call void @run_pieces(ptr %worker, ptr %pieces, i64 0, i64 1)
  br label %finished
shared:
  store ptr %plan, ptr %launch->plan
  store ptr %pieces, ptr %launch->block
  call void @share_stage(ptr %worker, ptr %launch, ptr %plan, ptr %stage)
  store ptr %own_plan, ptr %launch->plan
  br label %finished
finished:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, %end
  br i1 %more, label %next, label %done
done:
  ret void
}

define internal void @share_stage(ptr %worker, ptr %launch, ptr %plan, ptr %stage) nounwind {
  %pool = load ptr, ptr %plan->pool
  %helpers = load atomic i64, ptr %pool->helpers acquire, align 8
  %wanted = load i64, ptr %plan->max_workers
  %available = add i64 %helpers, 1
  %workers = call i64 @llvm.umin.i64(i64 %wanted, i64 %available)
  %has_helpers = icmp ugt i64 %workers, 1
  %time = call i64 @now()
  %crowded_until = load atomic i64, ptr %pool->crowded_until monotonic, align 8
  %has_cores = icmp sge i64 %time, %crowded_until
  %shares = and i1 %has_helpers, %has_cores
  br i1 %shares, label %share, label %alone
alone:
  %pieces = load ptr, ptr %stage->pieces
  %count = load i64, ptr %plan->total
  br label %piece
piece:
  %index = phi i64 [0, %alone], [%following, %run]
  %poll = load ptr, ptr %worker->poll
  %answer = call i32 %poll(ptr %worker)
  %abandon = icmp ne i32 %answer, 0
  br i1 %abandon, label %done, label %run
run:
  %following = add i64 %index, 1
  call void @run_pieces(ptr %worker, ptr %pieces, i64 %index, i64 %following)
  %more = icmp ult i64 %following, %count
  br i1 %more, label %piece, label %done
share:
  store i64 %workers, ptr %launch->workers
  %lull = load i64, ptr %stage->lull
  %awake_until = add i64 %time, %lull
  store atomic i64 %awake_until, ptr %pool->awake_until monotonic, align 8
  %run_parallel = load ptr, ptr %pool->run_parallel
  %is_main = call i1 @on_main_thread(ptr %plan)
  %may_take_gil = zext i1 %is_main to i64
  store i64 %may_take_gil, ptr %launch->may_take_gil  ; as in `run`
  store i64 0, ptr %launch->busy_time
  %busy_time = call i64 %run_parallel(ptr %worker, ptr %launch, ptr %plan)
  store i64 1, ptr %launch->may_take_gil
  ; A stage that took far too long, with most workers idle, has waited for one whose core the system gave away. When
  ; that has cost more than sharing has saved of late, the caller goes on alone for a while, which frees a core.
  %later = call i64 @now()
  %elapsed = sub i64 %later, %time
  %work = load i64, ptr %stage->work
  %slack = sub i64 %work, %elapsed
  %is_late = icmp slt i64 %slack, -$SPIN_TIME
  %if_idle = select i1 %is_late, i64 %slack, i64 0
  %saved = sub i64 %busy_time, %elapsed
  %half = lshr i64 %elapsed, 1
  %were_busy = icmp sge i64 %saved, %half
  %gain = select i1 %were_busy, i64 %saved, i64 %if_idle
  %credit = load atomic i64, ptr %pool->credit monotonic, align 8
  %balance = add i64 %credit, %gain
  %capped = call i64 @llvm.smin.i64(i64 %balance, i64 $MOST_CREDIT)
  %left = call i64 @llvm.smax.i64(i64 %capped, i64 0)
  store atomic i64 %left, ptr %pool->credit monotonic, align 8
  %in_debt = icmp slt i64 %balance, 0
  br i1 %in_debt, label %back_off, label %done
back_off:
  %multiple = mul i64 %balance, -$BACK_OFF
  %pause = call i64 @llvm.smin.i64(i64 %multiple, i64 $LONGEST_BACK_OFF)
  %until = add i64 %later, %pause
  store atomic i64 %until, ptr %pool->crowded_until monotonic, align 8
  br label %done
done:
  ret void
}

; Threads are pieces.
define void @run_pieces(ptr %worker, ptr %pieces, i64 %begin, i64 %end) nounwind {
start:
  br label %piece
piece:
  %index = phi i64 [%begin, %start], [%following, %piece]
  %record = getelementptr [$sizeof_piece x i8], ptr %pieces, i64 %index
  call void @run_piece(ptr %worker, ptr %record)
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, %end
  br i1 %more, label %piece, label %done
done:
  ret void
}

; After a fault, the calls that the program made earlier still run, so the first fault in its order is the one reported.
define internal void @run_piece(ptr %worker, ptr %piece) nounwind {
start:
  %launch = load ptr, ptr %worker->launch
  %calls = load ptr, ptr %piece->calls
  %count = load i64, ptr %piece->count
  %part = load i64, ptr %piece->part
  %parts = load i64, ptr %piece->parts
  %next_part = add i64 %part, 1
  br label %check
check:
  %index = phi i64 [0, %start], [%following, %next]
  %more = icmp ult i64 %index, %count
  %stop = load atomic i64, ptr %launch->stop monotonic, align 8
  %carries_on = icmp eq i64 %stop, 0
  %runs = and i1 %more, %carries_on
  br i1 %runs, label %fetch, label %done
fetch:
  %call = getelementptr [$sizeof_call x i8], ptr %calls, i64 %index
  %first_thread = load i64, ptr %call->first_thread
  %fault_thread = load atomic i64, ptr %launch->fault_thread monotonic, align 8
  %is_after_fault = icmp sgt i64 %first_thread, %fault_thread
  br i1 %is_after_fault, label %next, label %prepare
prepare:
  store i64 %first_thread, ptr %worker->first_thread
  %entry = load ptr, ptr %call->entry
  %blocks = load ptr, ptr %call->block
  %block_stride = load i64, ptr %call->block_stride
  %own = load i64, ptr %worker->index
  %block_offset = mul i64 %own, %block_stride
  %block = getelementptr i8, ptr %blocks, i64 %block_offset
  %total = load i64, ptr %call->total
  %slice = load i64, ptr %call->slice
  %is_whole = icmp eq i64 %parts, 1
  br i1 %is_whole, label %run, label %divide
divide:
  %part_begin = call i64 @boundary(ptr %call, i64 %part, i64 %parts)
  %part_end = call i64 @boundary(ptr %call, i64 %next_part, i64 %parts)
  %is_empty = icmp eq i64 %part_begin, %part_end
  br i1 %is_empty, label %next, label %run
run:
  %begin = phi i64 [0, %prepare], [%part_begin, %divide], [%slice_end, %ask]
  %end = phi i64 [%total, %prepare], [%part_end, %divide], [%end, %ask]
  %unclipped = add i64 %begin, %slice
  %slice_end = call i64 @llvm.umin.i64(i64 %unclipped, i64 %end)
  %chunk_begin = add i64 %first_thread, %begin
  %chunk_end = add i64 %first_thread, %slice_end
  store i64 %chunk_begin, ptr %worker->chunk_begin
  store i64 %chunk_end, ptr %worker->chunk_end
  call void %entry(ptr %worker, ptr %block, i64 %begin, i64 %slice_end)
  %is_finished = icmp eq i64 %slice_end, %end
  br i1 %is_finished, label %next, label %ask
ask:
  %poll = load ptr, ptr %worker->poll
  %answer = call i32 %poll(ptr %worker)
  %abandon = icmp ne i32 %answer, 0
  br i1 %abandon, label %done, label %run
next:
  %following = add i64 %index, 1
  br label %check
done:
  ret void
}

; The first thread of a part. Calls with equally many grains are cut in the same places.
define internal i64 @boundary(ptr %call, i64 %part, i64 %parts) alwaysinline nounwind {
  %total = load i64, ptr %call->total
  %grain = load i64, ptr %call->grain
  %grains = load i64, ptr %call->grains
  %scaled = mul i64 %grains, %part
  %before = udiv i64 %scaled, %parts
  %unclipped = mul i64 %before, %grain
  %thread = call i64 @llvm.umin.i64(i64 %unclipped, i64 %total)
  ret i64 %thread
}
