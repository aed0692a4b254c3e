; The slow paths that all kernels share. support.py describes the record and the table of operands that they read.

declare i64 @llvm.cttz.i64(i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define internal i64 @field(ptr %record, i64 %position) alwaysinline {
  %cell = getelementptr i64, ptr %record, i64 %position
  %value = load i64, ptr %cell
  ret i64 %value
}

define internal ptr @pointer_in(ptr %table, i64 %offset) alwaysinline {
  %cell = getelementptr i8, ptr %table, i64 %offset
  %pointer = load ptr, ptr %cell
  ret ptr %pointer
}

; One lane of one operand.
define internal i64 @operand(ptr %record, ptr %table, i64 %row, i64 %lane) noinline {
entry:
  %kinds = call i64 @field(ptr %record, i64 1)
  %shift = mul i64 %row, $KIND_BITS
  %kind = lshr i64 %kinds, %shift
  %place = and i64 %kind, 3
  %narrow_flag = and i64 %kind, $IS_NARROW
  %is_narrow = icmp ne i64 %narrow_flag, 0
  %position = add i64 %row, $CONSTANTS
  switch i64 %place, label %in_table [i64 $IN_RECORD, label %in_record  i64 $IN_BLOCK, label %in_block]
in_record:
  %constant = call i64 @field(ptr %record, i64 %position)
  ret i64 %constant
in_block:
  %offset = call i64 @field(ptr %record, i64 %position)
  %block = call ptr @pointer_in(ptr %table, i64 $BLOCK)
  %argument = getelementptr i8, ptr %block, i64 %offset
  br label %read
in_table:
  %vector_flag = and i64 %kind, $IS_VECTOR
  %is_vector = icmp ne i64 %vector_flag, 0
  %own_lane = select i1 %is_vector, i64 %lane, i64 0
  %size = select i1 %is_narrow, i64 4, i64 8
  %distance = mul i64 %own_lane, %size
  %staged = getelementptr [$ROW_BYTES x i8], ptr %table, i64 %row, i64 %distance
  br label %read
read:
  %cell = phi ptr [%argument, %in_block], [%staged, %in_table]
  br i1 %is_narrow, label %narrow, label %wide
narrow:
  %half = load i32, ptr %cell, align 1
  %extended = sext i32 %half to i64
  ret i64 %extended
wide:
  %whole = load i64, ptr %cell, align 1
  ret i64 %whole
}

; Faults for the lowest lane in %mask. The values of the message are the first operands. The thread of a lane is
; %base + (%index + lane) * %step.
define $CONVENTION void @treadle_report(ptr %record, ptr %table, i64 %base, i32 %index, i64 %step, i64 %mask) noinline nounwind $ATTRIBUTES {
entry:
  %values = alloca [$FAULT_VALUES x i64]
  %lane = call i64 @llvm.cttz.i64(i64 %mask, i1 false)
  br label %copy
copy:
  %row = phi i64 [0, %entry], [%next, %copy]
  %value = call i64 @operand(ptr %record, ptr %table, i64 %row, i64 %lane)
  %cell = getelementptr i64, ptr %values, i64 %row
  store i64 %value, ptr %cell
  %next = add i64 %row, 1
  %more = icmp ne i64 %next, $FAULT_VALUES
  br i1 %more, label %copy, label %done
done:
  %first = sext i32 %index to i64
  %steps = add i64 %first, %lane
  %distance = mul i64 %steps, %step
  %own = add i64 %base, %distance
  %worker = call ptr @pointer_in(ptr %table, i64 $WORKER)
  %wide_site = call i64 @field(ptr %record, i64 0)
  %site = trunc i64 %wide_site to i32
  %field = getelementptr i8, ptr %worker, i64 $FAULT
  %fault = load ptr, ptr %field
  call void %fault(ptr %worker, i32 %site, i64 %own, ptr %values)
  ret void
}

define $CONVENTION void @treadle_poll(ptr %worker) nounwind $ATTRIBUTES {
entry:
  %field = getelementptr i8, ptr %worker, i64 $POLL
  %poll = load ptr, ptr %field
  %answer = call i32 %poll(ptr %worker)
  %goes_on = icmp eq i32 %answer, 0
  br i1 %goes_on, label %done, label %stop
stop:
  %budget = getelementptr i8, ptr %worker, i64 $BUDGET
  store i64 -1, ptr %budget
  br label %done
done:
  ret void
}

; Wraps and checks the indices of each lane in %mask. A bad lane faults. The operands are the indices, the extents, the
; strides, the data pointer and the offset. Then it writes the lane's address, or moves its scalars.
define $CONVENTION void @treadle_access(ptr %record, ptr %table, i64 %base, i32 %first, i64 %step, i64 %mask) nounwind $ATTRIBUTES {
entry:
  %ndim = call i64 @field(ptr %record, i64 $NDIM)
  %size = call i64 @field(ptr %record, i64 $SIZE)
  %count = call i64 @field(ptr %record, i64 $COUNT)
  %width = call i64 @field(ptr %record, i64 $WIDTH)
  %action = call i64 @field(ptr %record, i64 $ACTION)
  %resolves = icmp eq i64 %action, $RESOLVE
  %loads = icmp eq i64 %action, $LOAD
  %addresses = getelementptr i8, ptr %table, i64 $ADDRESSES
  %spare = getelementptr i8, ptr %table, i64 $SPARE
  %nowhere = ptrtoint ptr %spare to i64
  %element_bytes = mul i64 %size, %count
  %all_bytes = mul i64 %element_bytes, %width
  %loaded_bytes = select i1 %loads, i64 %all_bytes, i64 0
  %cleared_bytes = select i1 %resolves, i64 %element_bytes, i64 %loaded_bytes
  call void @llvm.memset.p0.i64(ptr %spare, i8 0, i64 %cleared_bytes, i1 false)
  %data_row = mul i64 %ndim, 3
  %offset_row = add i64 %data_row, 1
  br label %lanes
lanes:
  %left = phi i64 [%mask, %entry], [%rest, %next_lane]
  %lane = call i64 @llvm.cttz.i64(i64 %left, i1 false)
  %cell = getelementptr i64, ptr %addresses, i64 %lane
  %data = call i64 @operand(ptr %record, ptr %table, i64 %data_row, i64 %lane)
  %offset = call i64 @operand(ptr %record, ptr %table, i64 %offset_row, i64 %lane)
  %start = add i64 %data, %offset
  br label %axes
axes:
  %axis = phi i64 [0, %lanes], [%next_axis, %check]
  %address = phi i64 [%start, %lanes], [%moved, %check]
  %finished = icmp eq i64 %axis, %ndim
  br i1 %finished, label %good, label %check
check:
  %extent_row = add i64 %axis, %ndim
  %stride_row = add i64 %extent_row, %ndim
  %index = call i64 @operand(ptr %record, ptr %table, i64 %axis, i64 %lane)
  %extent = call i64 @operand(ptr %record, ptr %table, i64 %extent_row, i64 %lane)
  %stride = call i64 @operand(ptr %record, ptr %table, i64 %stride_row, i64 %lane)
  %negative = icmp slt i64 %index, 0
  %from_end = add i64 %index, %extent
  %wrapped = select i1 %negative, i64 %from_end, i64 %index
  %distance = mul i64 %wrapped, %stride
  %moved = add i64 %address, %distance
  %next_axis = add i64 %axis, 1
  %valid = icmp ult i64 %wrapped, %extent
  br i1 %valid, label %axes, label %bad
bad:
  call $CONVENTION void @treadle_report(ptr %record, ptr %table, i64 %base, i32 %first, i64 %step, i64 %left)
  store i64 %nowhere, ptr %cell
  br label %next_lane
good:
  store i64 %address, ptr %cell
  %element = inttoptr i64 %address to ptr
  br i1 %resolves, label %next_lane, label %scalars
scalars:
  %k = phi i64 [0, %good], [%next, %scalars]
  %row = mul i64 %k, %width
  %position = add i64 %row, %lane
  %staged_at = mul i64 %position, %size
  %staged = getelementptr i8, ptr %spare, i64 %staged_at
  %stored_at = mul i64 %k, %size
  %stored = getelementptr i8, ptr %element, i64 %stored_at
  %to = select i1 %loads, ptr %staged, ptr %stored
  %from = select i1 %loads, ptr %stored, ptr %staged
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
  %last = load i64, ptr %cell
  %last_cell = getelementptr i8, ptr %table, i64 $LAST_ADDRESS
  store i64 %last, ptr %last_cell
  ret void
}
