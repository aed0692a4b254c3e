; The shadow memory of the race detector. shadow.py has the layouts.
;
; A cell has four slots, each zero or an access. Blocks run one after another, and so do the lanes of an epoch, so the
; first access of a kind stands for all the others:
;   load     the first load
;   store    the latest store that changed the value, or else the first
;   update   the first atomic. Or a load or store whose value has been replaced since, which conflicts just as much.
;   other    the latest access that found its slot taken by another thread

declare ptr @malloc(i64)
declare void @free(ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @llvm.umin.i64(i64, i64)

define internal ptr @at(ptr %words, i64 %position) alwaysinline {
  %word = getelementptr i64, ptr %words, i64 %position
  ret ptr %word
}

define internal i64 @get(ptr %words, i64 %position) alwaysinline {
  %word = call ptr @at(ptr %words, i64 %position)
  %value = load i64, ptr %word
  ret i64 %value
}

define internal ptr @follow(ptr %words, i64 %position) alwaysinline {
  %word = call ptr @at(ptr %words, i64 %position)
  %value = load ptr, ptr %word
  ret ptr %value
}

define internal void @set(ptr %words, i64 %position, i64 %value) alwaysinline {
  %word = call ptr @at(ptr %words, i64 %position)
  store i64 %value, ptr %word
  ret void
}

define internal void @point(ptr %words, i64 %position, ptr %value) alwaysinline {
  %word = call ptr @at(ptr %words, i64 %position)
  store ptr %value, ptr %word
  ret void
}

define internal i1 @has(i64 %word, i64 %bits) alwaysinline {
  %common = and i64 %word, %bits
  %any = icmp ne i64 %common, 0
  ret i1 %any
}

define internal i64 @byte(i64 %word, i64 %shift) alwaysinline {
  %moved = lshr i64 %word, %shift
  %low = and i64 %moved, 255
  ret i64 %low
}

define void @treadle_next_epoch(ptr %slots) nounwind {
  %state = load ptr, ptr %slots
  %epoch = call i64 @get(ptr %state, i64 $EPOCH)
  %next = add i64 %epoch, $LANES
  call void @set(ptr %state, i64 $EPOCH, i64 %next)
  ret void
}

define void @treadle_begin_block(ptr %slots) nounwind {
  call void @treadle_next_epoch(ptr %slots)
  %state = load ptr, ptr %slots
  %block = call i64 @get(ptr %slots, i64 1)
  %epoch = call i64 @get(ptr %state, i64 $EPOCH)
  %starts = call ptr @follow(ptr %state, i64 $STARTS)
  call void @set(ptr %starts, i64 %block, i64 %epoch)
  call void @set(ptr %state, i64 $BLOCK_START, i64 %epoch)
  ret void
}

define internal ptr @bucket(ptr %state, i64 %key) alwaysinline {
  %high = lshr i64 %key, $BUCKET_BITS
  %mixed = xor i64 %key, %high
  %position = and i64 %mixed, $BUCKET_MASK
  %buckets = call ptr @follow(ptr %state, i64 $BUCKETS)
  %bucket = call ptr @at(ptr %buckets, i64 %position)
  ret ptr %bucket
}

; Empties the shadow. Up to %kept of its pages stay for the next launch.
define void @treadle_clear_shadow(ptr %state, i64 %kept) nounwind {
entry:
  %first = call ptr @follow(ptr %state, i64 $USED)
  call void @point(ptr %state, i64 $USED, ptr null)
  br label %pages
pages:
  %page = phi ptr [%first, %entry], [%following, %unlink]
  %is_last = icmp eq ptr %page, null
  br i1 %is_last, label %trim, label %unlink
unlink:
  %following = call ptr @follow(ptr %page, i64 $PAGE_NEXT)
  %key = call i64 @get(ptr %page, i64 $PAGE_KEY)
  %bucket = call ptr @bucket(ptr %state, i64 %key)
  store ptr null, ptr %bucket
  %spare = call ptr @follow(ptr %state, i64 $SPARE)
  call void @point(ptr %page, i64 $PAGE_NEXT, ptr %spare)
  call void @point(ptr %state, i64 $SPARE, ptr %page)
  br label %pages
trim:
  %count = call i64 @get(ptr %state, i64 $PAGES)
  %too_many = icmp sgt i64 %count, %kept
  br i1 %too_many, label %release, label %done
release:
  %gone = call ptr @follow(ptr %state, i64 $SPARE)
  %rest = call ptr @follow(ptr %gone, i64 $PAGE_NEXT)
  call void @point(ptr %state, i64 $SPARE, ptr %rest)
  call void @free(ptr %gone)
  %fewer = sub i64 %count, 1
  call void @set(ptr %state, i64 $PAGES, i64 %fewer)
  br label %trim
done:
  ret void
}

; Null if there is no memory for it.
define internal ptr @new_page(ptr %state, ptr %bucket, i64 %key) noinline nounwind {
entry:
  %spare = call ptr @follow(ptr %state, i64 $SPARE)
  %has_none = icmp eq ptr %spare, null
  br i1 %has_none, label %allocate, label %reuse
reuse:
  %rest = call ptr @follow(ptr %spare, i64 $PAGE_NEXT)
  call void @point(ptr %state, i64 $SPARE, ptr %rest)
  br label %link
allocate:
  %fresh = call ptr @malloc(i64 $PAGE_BYTES)
  %failed = icmp eq ptr %fresh, null
  br i1 %failed, label %give_up, label %count
give_up:
  call void @set(ptr %state, i64 $IS_EXHAUSTED, i64 1)
  ret ptr null
count:
  %pages = call i64 @get(ptr %state, i64 $PAGES)
  %more = add i64 %pages, 1
  call void @set(ptr %state, i64 $PAGES, i64 %more)
  br label %link
link:
  %page = phi ptr [%spare, %reuse], [%fresh, %count]
  call void @llvm.memset.p0.i64(ptr %page, i8 0, i64 $PAGE_BYTES, i1 false)
  %used = call ptr @follow(ptr %state, i64 $USED)
  %chain = load ptr, ptr %bucket
  call void @set(ptr %page, i64 $PAGE_KEY, i64 %key)
  call void @point(ptr %page, i64 $PAGE_NEXT, ptr %used)
  call void @point(ptr %page, i64 $PAGE_CHAIN, ptr %chain)
  call void @point(ptr %state, i64 $USED, ptr %page)
  store ptr %page, ptr %bucket
  ret ptr %page
}

define internal ptr @page(ptr %state, i64 %key) alwaysinline {
entry:
  %bucket = call ptr @bucket(ptr %state, i64 %key)
  %first = load ptr, ptr %bucket
  br label %chain
chain:
  %page = phi ptr [%first, %entry], [%following, %compare]
  %is_missing = icmp eq ptr %page, null
  br i1 %is_missing, label %missing, label %compare
compare:
  %own = call i64 @get(ptr %page, i64 $PAGE_KEY)
  %following = call ptr @follow(ptr %page, i64 $PAGE_CHAIN)
  %is_found = icmp eq i64 %own, %key
  br i1 %is_found, label %found, label %chain
found:
  ret ptr %page
missing:
  %new = call ptr @new_page(ptr %state, ptr %bucket, i64 %key)
  ret ptr %new
}

; Whether an address lies in an argument that the kernel writes. The list of their ranges ends with zero.
define internal i1 @is_written(ptr %state, i64 %address) alwaysinline {
entry:
  %ranges = call ptr @follow(ptr %state, i64 $RANGES)
  br label %test
test:
  %range = phi ptr [%ranges, %entry], [%following, %test]
  %low = call i64 @get(ptr %range, i64 0)
  %size = call i64 @get(ptr %range, i64 1)
  %following = call ptr @at(ptr %range, i64 2)
  %distance = sub i64 %address, %low
  %is_inside = icmp ult i64 %distance, %size
  %is_last = icmp eq i64 %size, 0
  %ends = or i1 %is_inside, %is_last
  br i1 %ends, label %done, label %test
done:
  ret i1 %is_inside
}

; Keeps the first race of each site, with the indices of its access.
define internal void @record(ptr %slots, i64 %earlier, i64 %access, i64 %position) noinline cold nounwind {
entry:
  %state = load ptr, ptr %slots
  %shifted = lshr i64 %access, $WHO_BITS
  %site = and i64 %shifted, $SITE_MASK
  %start = mul i64 %site, $RECORD_WORDS
  %records = call ptr @follow(ptr %state, i64 $RECORDS)
  %record = call ptr @at(ptr %records, i64 %start)
  %known = load i64, ptr %record
  %is_new = icmp eq i64 %known, 0
  br i1 %is_new, label %fill, label %done
fill:
  %races = call i64 @get(ptr %state, i64 $RACES)
  %ordinal = add i64 %races, 1
  call void @set(ptr %state, i64 $RACES, i64 %ordinal)
  call void @set(ptr %record, i64 0, i64 %ordinal)
  call void @set(ptr %record, i64 1, i64 %earlier)
  call void @set(ptr %record, i64 2, i64 %access)
  %facts = call i64 @get(ptr %slots, i64 $FACTS)
  %ndim = call i64 @byte(i64 %facts, i64 $NDIM)
  %shift = call i64 @byte(i64 %facts, i64 $CELL_SHIFT)
  %offset = shl i64 %position, %shift
  %first = call i64 @get(ptr %slots, i64 $ADDRESS)
  %address = add i64 %first, %offset
  call void @set(ptr %record, i64 3, i64 %address)
  %to = call ptr @at(ptr %record, i64 4)
  %from = call ptr @at(ptr %slots, i64 $INDICES)
  %bytes = shl i64 %ndim, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  br label %done
done:
  ret void
}

; Whether a slot is empty, or from an earlier epoch of this block.
define internal i1 @is_past(i64 %slot, i64 %block_start, i64 %epoch) alwaysinline {
  %who = and i64 %slot, $WHO_MASK
  %is_empty = icmp eq i64 %slot, 0
  %in_block = icmp uge i64 %who, %block_start
  %is_earlier = icmp ult i64 %who, %epoch
  %both = and i1 %in_block, %is_earlier
  %either = or i1 %is_empty, %both
  ret i1 %either
}

define internal i1 @is_own(i64 %slot, i64 %access) alwaysinline {
  %difference = xor i64 %slot, %access
  %differs = call i1 @has(i64 %difference, i64 $WHO_MASK)
  %same = xor i1 %differs, true
  ret i1 %same
}

; Those in which the access in a slot, if it has one, differs from another.
define internal i64 @foreign_bits(i64 %slot, i64 %access) alwaysinline {
  %difference = xor i64 %slot, %access
  %is_taken = icmp ne i64 %slot, 0
  %bits = select i1 %is_taken, i64 %difference, i64 0
  ret i64 %bits
}

; The slot, if it is concurrent with the access and has one of the %kinds. Otherwise %found.
define internal i64 @conflict(i64 %found, i64 %slot, i64 %kinds, i64 %access, i64 %block_start, i64 %epoch, i64 %excuse) alwaysinline {
  %is_kind = call i1 @has(i64 %slot, i64 %kinds)
  %is_past = call i1 @is_past(i64 %slot, i64 %block_start, i64 %epoch)
  %is_own = call i1 @is_own(i64 %slot, i64 %access)
  %is_locked = call i1 @has(i64 %slot, i64 %excuse)
  %is_before = or i1 %is_past, %is_own
  %is_ordered = or i1 %is_before, %is_locked
  %of_kind = select i1 %is_kind, i64 %slot, i64 %found
  %result = select i1 %is_ordered, i64 %found, i64 %of_kind
  ret i64 %result
}

; Whether the access would conflict with all that the slot's does. One that no lock orders conflicts with more.
define internal i1 @supersedes(i64 %access, i64 %slot, i64 %block_start, i64 %epoch) alwaysinline {
  %is_past = call i1 @is_past(i64 %slot, i64 %block_start, i64 %epoch)
  %inverse = xor i64 %access, -1
  %only_in_slot = and i64 %slot, %inverse
  %is_weaker = call i1 @has(i64 %only_in_slot, i64 $RELEASED)
  %either = or i1 %is_past, %is_weaker
  ret i1 %either
}

; Enters an access in a cell that has some already. Gives the one that it races with, or zero.
define internal i64 @meet(ptr %cell, i64 %access, i64 %own_slot, i64 %block_start, i64 %epoch, i64 %excuse) alwaysinline {
entry:
  %load = call i64 @get(ptr %cell, i64 $LOAD_SLOT)
  %store = call i64 @get(ptr %cell, i64 $STORE_SLOT)
  %update = call i64 @get(ptr %cell, i64 $UPDATE_SLOT)
  %other = call i64 @get(ptr %cell, i64 $OTHER_SLOT)
  %is_load = call i1 @has(i64 %access, i64 $LOAD)
  %is_atomic = call i1 @has(i64 %access, i64 $UPDATE)
  %changes = call i1 @has(i64 %access, i64 $CHANGED)
  ; After its own store of the value that is there, a thread loads that value whatever the others do.
  %other_stored = call i1 @has(i64 %other, i64 $STORE)
  %other_is_past = call i1 @is_past(i64 %other, i64 %block_start, i64 %epoch)
  %other_is_own = call i1 @is_own(i64 %other, i64 %access)
  %other_is_before = or i1 %other_is_past, %other_is_own
  %has_stored = and i1 %other_stored, %other_is_before
  %against_load = select i1 %has_stored, i64 $UPDATE, i64 $UPDATE_OR_CHANGED
  %against_store = select i1 %changes, i64 $ANY_KIND, i64 $UPDATE
  %against_write = select i1 %is_atomic, i64 $LOAD_OR_STORE, i64 %against_store
  %kinds = select i1 %is_load, i64 %against_load, i64 %against_write
  %found1 = call i64 @conflict(i64 0, i64 %other, i64 %kinds, i64 %access, i64 %block_start, i64 %epoch, i64 %excuse)
  %found2 = call i64 @conflict(i64 %found1, i64 %load, i64 %kinds, i64 %access, i64 %block_start, i64 %epoch, i64 %excuse)
  %found3 = call i64 @conflict(i64 %found2, i64 %update, i64 %kinds, i64 %access, i64 %block_start, i64 %epoch, i64 %excuse)
  %found = call i64 @conflict(i64 %found3, i64 %store, i64 %kinds, i64 %access, i64 %block_start, i64 %epoch, i64 %excuse)
  br i1 %changes, label %replace, label %join
replace:
  call void @set(ptr %cell, i64 $STORE_SLOT, i64 %access)
  call void @set(ptr %cell, i64 $OTHER_SLOT, i64 0)
  %loader = and i64 %load, $WHO_MASK
  %storer = and i64 %store, $WHO_MASK
  %loaded_last = icmp ugt i64 %loader, %storer
  %never_stored = icmp eq i64 %store, 0
  %takes_load = or i1 %loaded_last, %never_stored
  %outdated = select i1 %takes_load, i64 %load, i64 %store
  %is_any = icmp ne i64 %outdated, 0
  %is_vacant = call i1 @supersedes(i64 %outdated, i64 %update, i64 %block_start, i64 %epoch)
  %moves = and i1 %is_any, %is_vacant
  %as_update = or i64 %outdated, $UPDATE
  %new_update = select i1 %moves, i64 %as_update, i64 %update
  call void @set(ptr %cell, i64 $UPDATE_SLOT, i64 %new_update)
  ret i64 %found
join:
  %held = call i64 @get(ptr %cell, i64 %own_slot)
  %is_outdone = call i1 @supersedes(i64 %access, i64 %held, i64 %block_start, i64 %epoch)
  %held_changed = call i1 @has(i64 %held, i64 $CHANGED)
  %stays = xor i1 %held_changed, true
  %takes_over = and i1 %is_outdone, %stays
  br i1 %takes_over, label %take, label %share
take:
  call void @set(ptr %cell, i64 %own_slot, i64 %access)
  ret i64 %found
share:
  %is_holder = call i1 @is_own(i64 %held, i64 %access)
  %still_stored = and i1 %is_load, %has_stored
  %keeps_other = or i1 %is_holder, %still_stored
  %new_other = select i1 %keeps_other, i64 %other, i64 %access
  call void @set(ptr %cell, i64 $OTHER_SLOT, i64 %new_other)
  ret i64 %found
}

define internal void @meet_others(ptr %slots, ptr %cell, i64 %access, i64 %own_slot, i64 %position) noinline nounwind {
entry:
  %state = load ptr, ptr %slots
  %facts = call i64 @get(ptr %slots, i64 $FACTS)
  %epoch = call i64 @get(ptr %state, i64 $EPOCH)
  %own_start = call i64 @get(ptr %state, i64 $BLOCK_START)
  %is_shared = call i1 @has(i64 %facts, i64 $IS_SHARED)
  %block_start = select i1 %is_shared, i64 0, i64 %own_start
  %is_acquired = call i1 @has(i64 %facts, i64 $IS_ACQUIRED)
  %excuse = select i1 %is_acquired, i64 $RELEASED, i64 0
  %earlier = call i64 @meet(ptr %cell, i64 %access, i64 %own_slot, i64 %block_start, i64 %epoch, i64 %excuse)
  %is_race = icmp ne i64 %earlier, 0
  br i1 %is_race, label %race, label %done
race:
  call void @record(ptr %slots, i64 %earlier, i64 %access, i64 %position)
  br label %done
done:
  ret void
}

; Enters an access in the cell at this position among its own. Most cells are empty, or have only what this thread did.
define internal void @enter(ptr %slots, i64 %own_slot, i64 %flags, i64 %position) alwaysinline {
entry:
  %state = load ptr, ptr %slots
  %first_number = call i64 @get(ptr %slots, i64 $NUMBER)
  %number = add i64 %first_number, %position
  %key = lshr i64 %number, $PAGE_BITS
  %page = call ptr @page(ptr %state, i64 %key)
  %has_no_page = icmp eq ptr %page, null
  br i1 %has_no_page, label %done, label %look
look:
  %epoch = call i64 @get(ptr %state, i64 $EPOCH)
  %given = call i64 @get(ptr %slots, i64 $ACCESS)
  %plain = add i64 %given, %epoch
  %access = or i64 %plain, %flags
  %in_page = and i64 %number, $PAGE_MASK
  %first_cell = call ptr @at(ptr %page, i64 $PAGE_CELLS)
  %cell = getelementptr [4 x i64], ptr %first_cell, i64 %in_page
  %load = call i64 @get(ptr %cell, i64 $LOAD_SLOT)
  %store = call i64 @get(ptr %cell, i64 $STORE_SLOT)
  %update = call i64 @get(ptr %cell, i64 $UPDATE_SLOT)
  %plain_slots = or i64 %load, %store
  %all_slots = or i64 %plain_slots, %update
  %is_empty = icmp eq i64 %all_slots, 0
  br i1 %is_empty, label %first, label %later
first:
  call void @set(ptr %cell, i64 %own_slot, i64 %access)
  ret void
later:
  %other = call i64 @get(ptr %cell, i64 $OTHER_SLOT)
  %in_load = call i64 @foreign_bits(i64 %load, i64 %access)
  %in_store = call i64 @foreign_bits(i64 %store, i64 %access)
  %in_update = call i64 @foreign_bits(i64 %update, i64 %access)
  %in_plain = or i64 %in_load, %in_store
  %in_three = or i64 %in_plain, %in_update
  %differences = and i64 %in_three, $WHO_OR_RELEASED
  %foreign = or i64 %differences, %other
  %is_alone = icmp eq i64 %foreign, 0
  br i1 %is_alone, label %alone, label %others
alone:
  %changes = icmp ne i64 %flags, 0
  br i1 %changes, label %replace, label %repeat
replace:
  call void @set(ptr %cell, i64 $STORE_SLOT, i64 %access)
  %never_stored = icmp eq i64 %store, 0
  %outdated = select i1 %never_stored, i64 %load, i64 %store
  %as_update = or i64 %outdated, $UPDATE
  %is_vacant = icmp eq i64 %update, 0
  %new_update = select i1 %is_vacant, i64 %as_update, i64 %update
  call void @set(ptr %cell, i64 $UPDATE_SLOT, i64 %new_update)
  ret void
repeat:
  %held = call i64 @get(ptr %cell, i64 %own_slot)
  %is_new_kind = icmp eq i64 %held, 0
  br i1 %is_new_kind, label %first, label %done
others:
  call void @meet_others(ptr %slots, ptr %cell, i64 %access, i64 %own_slot, i64 %position)
  br label %done
done:
  ret void
}

; These three are for an access that has one cell.

define void @treadle_note_load(ptr %slots) nounwind {
  call void @enter(ptr %slots, i64 $LOAD_SLOT, i64 0, i64 0)
  ret void
}

define void @treadle_note_atomic(ptr %slots) nounwind {
  call void @enter(ptr %slots, i64 $UPDATE_SLOT, i64 0, i64 0)
  ret void
}

define void @treadle_note_store(ptr %slots) nounwind {
  %changes = call i64 @get(ptr %slots, i64 $CHANGES)
  %flags = mul i64 %changes, $CHANGED
  call void @enter(ptr %slots, i64 $STORE_SLOT, i64 %flags, i64 0)
  ret void
}

define void @treadle_note_any(ptr %slots) nounwind {
entry:
  %state = load ptr, ptr %slots
  %facts = call i64 @get(ptr %slots, i64 $FACTS)
  %is_stray = call i1 @has(i64 %facts, i64 $IS_STRAY)
  br i1 %is_stray, label %stray, label %watched
stray:
  %address = call i64 @get(ptr %slots, i64 $ADDRESS)
  %is_written = call i1 @is_written(ptr %state, i64 %address)
  br i1 %is_written, label %watched, label %done
watched:
  %access = call i64 @get(ptr %slots, i64 $ACCESS)
  %changes = call i64 @get(ptr %slots, i64 $CHANGES)
  %is_load = call i1 @has(i64 %access, i64 $LOAD)
  %is_store = call i1 @has(i64 %access, i64 $STORE)
  %write_slot = select i1 %is_store, i64 $STORE_SLOT, i64 $UPDATE_SLOT
  %own_slot = select i1 %is_load, i64 $LOAD_SLOT, i64 %write_slot
  %scalar_shift = call i64 @byte(i64 %facts, i64 $SCALAR_SHIFT)
  %count = lshr i64 %facts, $CELLS
  br label %cells
cells:
  %position = phi i64 [0, %watched], [%next, %cells]
  %scalar = lshr i64 %position, %scalar_shift
  %bit = call i64 @llvm.umin.i64(i64 %scalar, i64 63)
  %from_bit = lshr i64 %changes, %bit
  %is_changed = and i64 %from_bit, 1
  %flags = mul i64 %is_changed, $CHANGED
  call void @enter(ptr %slots, i64 %own_slot, i64 %flags, i64 %position)
  %next = add i64 %position, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %cells, label %done
done:
  ret void
}
