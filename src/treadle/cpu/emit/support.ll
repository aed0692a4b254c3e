; The slow paths that all kernels share. support.py describes the table of operands that they read.

declare i64 @llvm.cttz.i64(i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; One lane of one row. A row's kind is 0 for one i64, 1 for a vector of i32 and 2 for a vector of i64.
define internal i64 @operand(ptr %table, i64 %kinds, i64 %row, i64 %lane) noinline {
  %shift = shl i64 %row, 1
  %shifted = lshr i64 %kinds, %shift
  %kind = and i64 %shifted, 3
  %start = getelementptr [$ROW_BYTES x i8], ptr %table, i64 %row
  %step = mul i64 %kind, %lane
  %cell = getelementptr i32, ptr %start, i64 %step
  %wide = load i64, ptr %cell, align 4
  %narrow = load i32, ptr %cell
  %extended = sext i32 %narrow to i64
  %is_narrow = icmp eq i64 %kind, 1
  %value = select i1 %is_narrow, i64 %extended, i64 %wide
  ret i64 %value
}

; Faults for the lowest lane in %mask. The values of the message are the first rows.
define void @treadle_report(ptr %worker, i32 %site, i64 %thread, i64 %step, i64 %mask, ptr %table, i64 %kinds) noinline {
entry:
  %values = alloca [$FAULT_VALUES x i64]
  %lane = call i64 @llvm.cttz.i64(i64 %mask, i1 false)
  br label %copy
copy:
  %row = phi i64 [0, %entry], [%next, %copy]
  %value = call i64 @operand(ptr %table, i64 %kinds, i64 %row, i64 %lane)
  %cell = getelementptr i64, ptr %values, i64 %row
  store i64 %value, ptr %cell
  %next = add i64 %row, 1
  %more = icmp ne i64 %next, $FAULT_VALUES
  br i1 %more, label %copy, label %done
done:
  %distance = mul i64 %lane, %step
  %own = add i64 %thread, %distance
  %field = getelementptr i8, ptr %worker, i64 $FAULT_OFFSET
  %fault = load ptr, ptr %field
  call void %fault(ptr %worker, i32 %site, i64 %own, ptr %values)
  ret void
}

; Wraps and checks the indices of each lane in %mask, and writes its address. A bad lane faults, and gets the address
; of %size spare bytes of zeros. The rows are the indices, the extents, the strides, the data pointer and the offset.
define void @treadle_resolve(
    ptr %worker, i32 %site, i64 %thread, i64 %step, i64 %mask, ptr %table, i64 %kinds, i64 %ndim, i64 %size) {
entry:
  %addresses = getelementptr i8, ptr %table, i64 $ADDRESSES
  %spare = getelementptr i8, ptr %table, i64 $SPARE
  %nowhere = ptrtoint ptr %spare to i64
  %data_row = mul i64 %ndim, 3
  %offset_row = add i64 %data_row, 1
  br label %lanes
lanes:
  %left = phi i64 [%mask, %entry], [%rest, %write]
  %lane = call i64 @llvm.cttz.i64(i64 %left, i1 false)
  %data = call i64 @operand(ptr %table, i64 %kinds, i64 %data_row, i64 %lane)
  %offset = call i64 @operand(ptr %table, i64 %kinds, i64 %offset_row, i64 %lane)
  %start = add i64 %data, %offset
  br label %axes
axes:
  %axis = phi i64 [0, %lanes], [%next_axis, %check]
  %address = phi i64 [%start, %lanes], [%moved, %check]
  %finished = icmp eq i64 %axis, %ndim
  br i1 %finished, label %write, label %check
check:
  %extent_row = add i64 %axis, %ndim
  %stride_row = add i64 %extent_row, %ndim
  %index = call i64 @operand(ptr %table, i64 %kinds, i64 %axis, i64 %lane)
  %extent = call i64 @operand(ptr %table, i64 %kinds, i64 %extent_row, i64 %lane)
  %stride = call i64 @operand(ptr %table, i64 %kinds, i64 %stride_row, i64 %lane)
  %negative = icmp slt i64 %index, 0
  %from_end = add i64 %index, %extent
  %wrapped = select i1 %negative, i64 %from_end, i64 %index
  %distance = mul i64 %wrapped, %stride
  %moved = add i64 %address, %distance
  %next_axis = add i64 %axis, 1
  %valid = icmp ult i64 %wrapped, %extent
  br i1 %valid, label %axes, label %bad
bad:
  call void @treadle_report(ptr %worker, i32 %site, i64 %thread, i64 %step, i64 %left, ptr %table, i64 %kinds)
  call void @llvm.memset.p0.i64(ptr %spare, i8 0, i64 %size, i1 false)
  br label %write
write:
  %result = phi i64 [%address, %axes], [%nowhere, %bad]
  %cell = getelementptr i64, ptr %addresses, i64 %lane
  store i64 %result, ptr %cell
  %below = add i64 %left, -1
  %rest = and i64 %left, %below
  %more = icmp ne i64 %rest, 0
  br i1 %more, label %lanes, label %done
done:
  ret void
}

; Copies %count scalars of %size bytes between each resolved address and %stage, which has a row of %width for each.
define void @treadle_transfer(i64 %mask, ptr %table, ptr %stage, i64 %width, i64 %size, i64 %count, i1 %stores) {
entry:
  %addresses = getelementptr i8, ptr %table, i64 $ADDRESSES
  br label %lanes
lanes:
  %left = phi i64 [%mask, %entry], [%rest, %next_lane]
  %lane = call i64 @llvm.cttz.i64(i64 %left, i1 false)
  %cell = getelementptr i64, ptr %addresses, i64 %lane
  %address = load ptr, ptr %cell
  br label %scalars
scalars:
  %k = phi i64 [0, %lanes], [%next, %scalars]
  %row = mul i64 %k, %width
  %position = add i64 %row, %lane
  %staged_at = mul i64 %position, %size
  %staged = getelementptr i8, ptr %stage, i64 %staged_at
  %stored_at = mul i64 %k, %size
  %stored = getelementptr i8, ptr %address, i64 %stored_at
  %to = select i1 %stores, ptr %stored, ptr %staged
  %from = select i1 %stores, ptr %staged, ptr %stored
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %size, i1 false)
  %next = add i64 %k, 1
  %again = icmp ne i64 %next, %count
  br i1 %again, label %scalars, label %next_lane
next_lane:
  %below = add i64 %left, -1
  %rest = and i64 %left, %below
  %more = icmp ne i64 %rest, 0
  br i1 %more, label %lanes, label %done
done:
  ret void
}
