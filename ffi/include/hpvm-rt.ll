; The ulms HPVM runtime, as the module that HPVM's compiler links into programs.
; Generated from ffi/src/exports.rs. Each function forwards to the shared library, which is
; loaded at run time so that programs need no new link flags.

target datalayout = "e-m:e-i64:64-f80:128-n8:16:32:64-S128"
target triple = "x86_64-unknown-linux-gnu"

; `ulms hpvm install` puts the library's absolute path in the next line.
@ulms.installed = private constant [16 x i8] c"libulms_hpvm.so\00"
@ulms.searched = private constant [16 x i8] c"libulms_hpvm.so\00"
@ulms.failure = private constant [53 x i8] c"ERROR: cannot load %s from the ulms runtime %s (%s)\0A\00"

; The compiler's passes take this declaration from here.
declare i8* @malloc(i64)

declare i8* @dlopen(i8*, i32)
declare i8* @dlsym(i8*, i8*)
declare i8* @dlerror()
declare i32 @printf(i8*, ...)
declare void @exit(i32)

define private i8* @ulms.address(i8** %slot, i8* %name) alwaysinline {
  %known = load atomic i8*, i8** %slot acquire, align 8
  %is_unknown = icmp eq i8* %known, null
  br i1 %is_unknown, label %unknown, label %done
done:
  ret i8* %known
unknown:
  %found = call i8* @ulms.look_up(i8* %name)
  store atomic i8* %found, i8** %slot release, align 8
  ret i8* %found
}

; Tries the installed path, and then the loader's search path for a program that has moved.
define private i8* @ulms.look_up(i8* %name) cold noinline {
start:
  %installed = bitcast [16 x i8]* @ulms.installed to i8*
  %first = call i8* @dlopen(i8* %installed, i32 2) ; RTLD_NOW
  %has_moved = icmp eq i8* %first, null
  br i1 %has_moved, label %search, label %loaded
search:
  %second = call i8* @dlopen(i8* bitcast ([16 x i8]* @ulms.searched to i8*), i32 2)
  %is_missing = icmp eq i8* %second, null
  br i1 %is_missing, label %fail, label %loaded
loaded:
  %library = phi i8* [ %first, %start ], [ %second, %search ]
  %address = call i8* @dlsym(i8* %library, i8* %name)
  %is_absent = icmp eq i8* %address, null
  br i1 %is_absent, label %fail, label %done
done:
  ret i8* %address
fail:
  %cause = call i8* @dlerror()
  %format = bitcast [53 x i8]* @ulms.failure to i8*
  call i32 (i8*, ...) @printf(i8* %format, i8* %name, i8* %installed, i8* %cause)
  call void @exit(i32 1)
  unreachable
}

@ulms.name.llvm_hpvm_cpu_dstack_push = private constant [26 x i8] c"llvm_hpvm_cpu_dstack_push\00"
@ulms.slot.llvm_hpvm_cpu_dstack_push = private global i8* null
define void @llvm_hpvm_cpu_dstack_push(i32 %dims, i64 %limit_x, i64 %x, i64 %limit_y, i64 %y, i64 %limit_z, i64 %z) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_cpu_dstack_push, i8* getelementptr ([26 x i8], [26 x i8]* @ulms.name.llvm_hpvm_cpu_dstack_push, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i32, i64, i64, i64, i64, i64, i64)*
  tail call void %.target(i32 %dims, i64 %limit_x, i64 %x, i64 %limit_y, i64 %y, i64 %limit_z, i64 %z)
  ret void
}

@ulms.name.llvm_hpvm_cpu_dstack_pop = private constant [25 x i8] c"llvm_hpvm_cpu_dstack_pop\00"
@ulms.slot.llvm_hpvm_cpu_dstack_pop = private global i8* null
define void @llvm_hpvm_cpu_dstack_pop() {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_cpu_dstack_pop, i8* getelementptr ([25 x i8], [25 x i8]* @ulms.name.llvm_hpvm_cpu_dstack_pop, i64 0, i64 0))
  %.target = bitcast i8* %.address to void ()*
  tail call void %.target()
  ret void
}

@ulms.name.llvm_hpvm_cpu_getDimLimit = private constant [26 x i8] c"llvm_hpvm_cpu_getDimLimit\00"
@ulms.slot.llvm_hpvm_cpu_getDimLimit = private global i8* null
define i64 @llvm_hpvm_cpu_getDimLimit(i32 %level, i32 %dim) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_cpu_getDimLimit, i8* getelementptr ([26 x i8], [26 x i8]* @ulms.name.llvm_hpvm_cpu_getDimLimit, i64 0, i64 0))
  %.target = bitcast i8* %.address to i64 (i32, i32)*
  %.result = tail call i64 %.target(i32 %level, i32 %dim)
  ret i64 %.result
}

@ulms.name.llvm_hpvm_cpu_getDimInstance = private constant [29 x i8] c"llvm_hpvm_cpu_getDimInstance\00"
@ulms.slot.llvm_hpvm_cpu_getDimInstance = private global i8* null
define i64 @llvm_hpvm_cpu_getDimInstance(i32 %level, i32 %dim) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_cpu_getDimInstance, i8* getelementptr ([29 x i8], [29 x i8]* @ulms.name.llvm_hpvm_cpu_getDimInstance, i64 0, i64 0))
  %.target = bitcast i8* %.address to i64 (i32, i32)*
  %.result = tail call i64 %.target(i32 %level, i32 %dim)
  ret i64 %.result
}

@ulms.name.llvm_hpvm_track_mem = private constant [20 x i8] c"llvm_hpvm_track_mem\00"
@ulms.slot.llvm_hpvm_track_mem = private global i8* null
define void @llvm_hpvm_track_mem(i8* %host, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_track_mem, i8* getelementptr ([20 x i8], [20 x i8]* @ulms.name.llvm_hpvm_track_mem, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*, i64)*
  tail call void %.target(i8* %host, i64 %size)
  ret void
}

@ulms.name.llvm_hpvm_untrack_mem = private constant [22 x i8] c"llvm_hpvm_untrack_mem\00"
@ulms.slot.llvm_hpvm_untrack_mem = private global i8* null
define void @llvm_hpvm_untrack_mem(i8* %host) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_untrack_mem, i8* getelementptr ([22 x i8], [22 x i8]* @ulms.name.llvm_hpvm_untrack_mem, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %host)
  ret void
}

@ulms.name.llvm_hpvm_request_mem = private constant [22 x i8] c"llvm_hpvm_request_mem\00"
@ulms.slot.llvm_hpvm_request_mem = private global i8* null
define i8* @llvm_hpvm_request_mem(i8* %host, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_request_mem, i8* getelementptr ([22 x i8], [22 x i8]* @ulms.name.llvm_hpvm_request_mem, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i64)*
  %.result = tail call i8* %.target(i8* %host, i64 %size)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_cpu_argument_ptr = private constant [27 x i8] c"llvm_hpvm_cpu_argument_ptr\00"
@ulms.slot.llvm_hpvm_cpu_argument_ptr = private global i8* null
define i8* @llvm_hpvm_cpu_argument_ptr(i8* %host, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_cpu_argument_ptr, i8* getelementptr ([27 x i8], [27 x i8]* @ulms.name.llvm_hpvm_cpu_argument_ptr, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i64)*
  %.result = tail call i8* %.target(i8* %host, i64 %size)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_cpu_launch = private constant [21 x i8] c"llvm_hpvm_cpu_launch\00"
@ulms.slot.llvm_hpvm_cpu_launch = private global i8* null
define i8* @llvm_hpvm_cpu_launch(i8* (i8*)* %root, i8* %args) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_cpu_launch, i8* getelementptr ([21 x i8], [21 x i8]* @ulms.name.llvm_hpvm_cpu_launch, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8* (i8*)*, i8*)*
  %.result = tail call i8* %.target(i8* (i8*)* %root, i8* %args)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_cpu_wait = private constant [19 x i8] c"llvm_hpvm_cpu_wait\00"
@ulms.slot.llvm_hpvm_cpu_wait = private global i8* null
define void @llvm_hpvm_cpu_wait(i8* %graph) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_cpu_wait, i8* getelementptr ([19 x i8], [19 x i8]* @ulms.name.llvm_hpvm_cpu_wait, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %graph)
  ret void
}

@ulms.name.llvm_hpvm_ocl_initContext = private constant [26 x i8] c"llvm_hpvm_ocl_initContext\00"
@ulms.slot.llvm_hpvm_ocl_initContext = private global i8* null
define i8* @llvm_hpvm_ocl_initContext(i32 %target) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_initContext, i8* getelementptr ([26 x i8], [26 x i8]* @ulms.name.llvm_hpvm_ocl_initContext, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i32)*
  %.result = tail call i8* %.target(i32 %target)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_ocl_launch = private constant [21 x i8] c"llvm_hpvm_ocl_launch\00"
@ulms.slot.llvm_hpvm_ocl_launch = private global i8* null
define i8* @llvm_hpvm_ocl_launch(i8* %file, i8* %name) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_launch, i8* getelementptr ([21 x i8], [21 x i8]* @ulms.name.llvm_hpvm_ocl_launch, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i8*)*
  %.result = tail call i8* %.target(i8* %file, i8* %name)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_ocl_argument_scalar = private constant [30 x i8] c"llvm_hpvm_ocl_argument_scalar\00"
@ulms.slot.llvm_hpvm_ocl_argument_scalar = private global i8* null
define void @llvm_hpvm_ocl_argument_scalar(i8* %kernel, i8* %value, i32 %index, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_argument_scalar, i8* getelementptr ([30 x i8], [30 x i8]* @ulms.name.llvm_hpvm_ocl_argument_scalar, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*, i8*, i32, i64)*
  tail call void %.target(i8* %kernel, i8* %value, i32 %index, i64 %size)
  ret void
}

@ulms.name.llvm_hpvm_ocl_argument_shared = private constant [30 x i8] c"llvm_hpvm_ocl_argument_shared\00"
@ulms.slot.llvm_hpvm_ocl_argument_shared = private global i8* null
define void @llvm_hpvm_ocl_argument_shared(i8* %kernel, i32 %index, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_argument_shared, i8* getelementptr ([30 x i8], [30 x i8]* @ulms.name.llvm_hpvm_ocl_argument_shared, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*, i32, i64)*
  tail call void %.target(i8* %kernel, i32 %index, i64 %size)
  ret void
}

@ulms.name.llvm_hpvm_ocl_argument_ptr = private constant [27 x i8] c"llvm_hpvm_ocl_argument_ptr\00"
@ulms.slot.llvm_hpvm_ocl_argument_ptr = private global i8* null
define i8* @llvm_hpvm_ocl_argument_ptr(i8* %kernel, i8* %host, i32 %index, i64 %size, i1 %is_input, i1 %is_output) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_argument_ptr, i8* getelementptr ([27 x i8], [27 x i8]* @ulms.name.llvm_hpvm_ocl_argument_ptr, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i8*, i32, i64, i1, i1)*
  %.result = tail call i8* %.target(i8* %kernel, i8* %host, i32 %index, i64 %size, i1 %is_input, i1 %is_output)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_ocl_output_ptr = private constant [25 x i8] c"llvm_hpvm_ocl_output_ptr\00"
@ulms.slot.llvm_hpvm_ocl_output_ptr = private global i8* null
define i8* @llvm_hpvm_ocl_output_ptr(i8* %kernel, i32 %index, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_output_ptr, i8* getelementptr ([25 x i8], [25 x i8]* @ulms.name.llvm_hpvm_ocl_output_ptr, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i32, i64)*
  %.result = tail call i8* %.target(i8* %kernel, i32 %index, i64 %size)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_ocl_executeNode = private constant [26 x i8] c"llvm_hpvm_ocl_executeNode\00"
@ulms.slot.llvm_hpvm_ocl_executeNode = private global i8* null
define i8* @llvm_hpvm_ocl_executeNode(i8* %kernel, i32 %dims, i64* %local, i64* %global) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_executeNode, i8* getelementptr ([26 x i8], [26 x i8]* @ulms.name.llvm_hpvm_ocl_executeNode, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i32, i64*, i64*)*
  %.result = tail call i8* %.target(i8* %kernel, i32 %dims, i64* %local, i64* %global)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_ocl_wait = private constant [19 x i8] c"llvm_hpvm_ocl_wait\00"
@ulms.slot.llvm_hpvm_ocl_wait = private global i8* null
define void @llvm_hpvm_ocl_wait(i8* %kernel) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_wait, i8* getelementptr ([19 x i8], [19 x i8]* @ulms.name.llvm_hpvm_ocl_wait, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %kernel)
  ret void
}

@ulms.name.llvm_hpvm_ocl_getOutput = private constant [24 x i8] c"llvm_hpvm_ocl_getOutput\00"
@ulms.slot.llvm_hpvm_ocl_getOutput = private global i8* null
define i8* @llvm_hpvm_ocl_getOutput(i8* %kernel, i8* %host, i8* %device, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_getOutput, i8* getelementptr ([24 x i8], [24 x i8]* @ulms.name.llvm_hpvm_ocl_getOutput, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i8*, i8*, i64)*
  %.result = tail call i8* %.target(i8* %kernel, i8* %host, i8* %device, i64 %size)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_ocl_free = private constant [19 x i8] c"llvm_hpvm_ocl_free\00"
@ulms.slot.llvm_hpvm_ocl_free = private global i8* null
define void @llvm_hpvm_ocl_free(i8* %device) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_free, i8* getelementptr ([19 x i8], [19 x i8]* @ulms.name.llvm_hpvm_ocl_free, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %device)
  ret void
}

@ulms.name.llvm_hpvm_ocl_clearContext = private constant [27 x i8] c"llvm_hpvm_ocl_clearContext\00"
@ulms.slot.llvm_hpvm_ocl_clearContext = private global i8* null
define void @llvm_hpvm_ocl_clearContext(i8* %kernel) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_ocl_clearContext, i8* getelementptr ([27 x i8], [27 x i8]* @ulms.name.llvm_hpvm_ocl_clearContext, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %kernel)
  ret void
}

@ulms.name.llvm_hpvm_streamLaunch = private constant [23 x i8] c"llvm_hpvm_streamLaunch\00"
@ulms.slot.llvm_hpvm_streamLaunch = private global i8* null
define i8* @llvm_hpvm_streamLaunch(void (i8*, i8*)* %setup, i8* %args) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_streamLaunch, i8* getelementptr ([23 x i8], [23 x i8]* @ulms.name.llvm_hpvm_streamLaunch, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (void (i8*, i8*)*, i8*)*
  %.result = tail call i8* %.target(void (i8*, i8*)* %setup, i8* %args)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_streamPush = private constant [21 x i8] c"llvm_hpvm_streamPush\00"
@ulms.slot.llvm_hpvm_streamPush = private global i8* null
define void @llvm_hpvm_streamPush(i8* %graph, i8* %args) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_streamPush, i8* getelementptr ([21 x i8], [21 x i8]* @ulms.name.llvm_hpvm_streamPush, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*, i8*)*
  tail call void %.target(i8* %graph, i8* %args)
  ret void
}

@ulms.name.llvm_hpvm_streamPop = private constant [20 x i8] c"llvm_hpvm_streamPop\00"
@ulms.slot.llvm_hpvm_streamPop = private global i8* null
define i8* @llvm_hpvm_streamPop(i8* %graph) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_streamPop, i8* getelementptr ([20 x i8], [20 x i8]* @ulms.name.llvm_hpvm_streamPop, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*)*
  %.result = tail call i8* %.target(i8* %graph)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_streamWait = private constant [21 x i8] c"llvm_hpvm_streamWait\00"
@ulms.slot.llvm_hpvm_streamWait = private global i8* null
define void @llvm_hpvm_streamWait(i8* %graph) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_streamWait, i8* getelementptr ([21 x i8], [21 x i8]* @ulms.name.llvm_hpvm_streamWait, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %graph)
  ret void
}

@ulms.name.llvm_hpvm_createBindInBuffer = private constant [29 x i8] c"llvm_hpvm_createBindInBuffer\00"
@ulms.slot.llvm_hpvm_createBindInBuffer = private global i8* null
define i8* @llvm_hpvm_createBindInBuffer(i8* %graph, i64 %size, i32 %port) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_createBindInBuffer, i8* getelementptr ([29 x i8], [29 x i8]* @ulms.name.llvm_hpvm_createBindInBuffer, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i64, i32)*
  %.result = tail call i8* %.target(i8* %graph, i64 %size, i32 %port)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_createBindOutBuffer = private constant [30 x i8] c"llvm_hpvm_createBindOutBuffer\00"
@ulms.slot.llvm_hpvm_createBindOutBuffer = private global i8* null
define i8* @llvm_hpvm_createBindOutBuffer(i8* %graph, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_createBindOutBuffer, i8* getelementptr ([30 x i8], [30 x i8]* @ulms.name.llvm_hpvm_createBindOutBuffer, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i64)*
  %.result = tail call i8* %.target(i8* %graph, i64 %size)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_createEdgeBuffer = private constant [27 x i8] c"llvm_hpvm_createEdgeBuffer\00"
@ulms.slot.llvm_hpvm_createEdgeBuffer = private global i8* null
define i8* @llvm_hpvm_createEdgeBuffer(i8* %graph, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_createEdgeBuffer, i8* getelementptr ([27 x i8], [27 x i8]* @ulms.name.llvm_hpvm_createEdgeBuffer, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i64)*
  %.result = tail call i8* %.target(i8* %graph, i64 %size)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_createLastInputBuffer = private constant [32 x i8] c"llvm_hpvm_createLastInputBuffer\00"
@ulms.slot.llvm_hpvm_createLastInputBuffer = private global i8* null
define i8* @llvm_hpvm_createLastInputBuffer(i8* %graph, i64 %size) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_createLastInputBuffer, i8* getelementptr ([32 x i8], [32 x i8]* @ulms.name.llvm_hpvm_createLastInputBuffer, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* (i8*, i64)*
  %.result = tail call i8* %.target(i8* %graph, i64 %size)
  ret i8* %.result
}

@ulms.name.llvm_hpvm_bufferPush = private constant [21 x i8] c"llvm_hpvm_bufferPush\00"
@ulms.slot.llvm_hpvm_bufferPush = private global i8* null
define void @llvm_hpvm_bufferPush(i8* %buffer, i64 %value) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_bufferPush, i8* getelementptr ([21 x i8], [21 x i8]* @ulms.name.llvm_hpvm_bufferPush, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*, i64)*
  tail call void %.target(i8* %buffer, i64 %value)
  ret void
}

@ulms.name.llvm_hpvm_bufferPop = private constant [20 x i8] c"llvm_hpvm_bufferPop\00"
@ulms.slot.llvm_hpvm_bufferPop = private global i8* null
define i64 @llvm_hpvm_bufferPop(i8* %buffer) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_bufferPop, i8* getelementptr ([20 x i8], [20 x i8]* @ulms.name.llvm_hpvm_bufferPop, i64 0, i64 0))
  %.target = bitcast i8* %.address to i64 (i8*)*
  %.result = tail call i64 %.target(i8* %buffer)
  ret i64 %.result
}

@ulms.name.llvm_hpvm_createThread = private constant [23 x i8] c"llvm_hpvm_createThread\00"
@ulms.slot.llvm_hpvm_createThread = private global i8* null
define void @llvm_hpvm_createThread(i8* %graph, i8* (i8*)* %stage, i8* %args) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_createThread, i8* getelementptr ([23 x i8], [23 x i8]* @ulms.name.llvm_hpvm_createThread, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*, i8* (i8*)*, i8*)*
  tail call void %.target(i8* %graph, i8* (i8*)* %stage, i8* %args)
  ret void
}

@ulms.name.llvm_hpvm_freeThreads = private constant [22 x i8] c"llvm_hpvm_freeThreads\00"
@ulms.slot.llvm_hpvm_freeThreads = private global i8* null
define void @llvm_hpvm_freeThreads(i8* %graph) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_freeThreads, i8* getelementptr ([22 x i8], [22 x i8]* @ulms.name.llvm_hpvm_freeThreads, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %graph)
  ret void
}

@ulms.name.llvm_hpvm_freeBuffers = private constant [22 x i8] c"llvm_hpvm_freeBuffers\00"
@ulms.slot.llvm_hpvm_freeBuffers = private global i8* null
define void @llvm_hpvm_freeBuffers(i8* %graph) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_freeBuffers, i8* getelementptr ([22 x i8], [22 x i8]* @ulms.name.llvm_hpvm_freeBuffers, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %graph)
  ret void
}

@ulms.name.llvm_hpvm_initializeTimerSet = private constant [29 x i8] c"llvm_hpvm_initializeTimerSet\00"
@ulms.slot.llvm_hpvm_initializeTimerSet = private global i8* null
define i8* @llvm_hpvm_initializeTimerSet() {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_initializeTimerSet, i8* getelementptr ([29 x i8], [29 x i8]* @ulms.name.llvm_hpvm_initializeTimerSet, i64 0, i64 0))
  %.target = bitcast i8* %.address to i8* ()*
  %.result = tail call i8* %.target()
  ret i8* %.result
}

@ulms.name.llvm_hpvm_switchToTimer = private constant [24 x i8] c"llvm_hpvm_switchToTimer\00"
@ulms.slot.llvm_hpvm_switchToTimer = private global i8* null
define void @llvm_hpvm_switchToTimer(i8** %slot, i32 %id) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_switchToTimer, i8* getelementptr ([24 x i8], [24 x i8]* @ulms.name.llvm_hpvm_switchToTimer, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8**, i32)*
  tail call void %.target(i8** %slot, i32 %id)
  ret void
}

@ulms.name.llvm_hpvm_printTimerSet = private constant [24 x i8] c"llvm_hpvm_printTimerSet\00"
@ulms.slot.llvm_hpvm_printTimerSet = private global i8* null
define void @llvm_hpvm_printTimerSet(i8** %slot, i8* %name) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.llvm_hpvm_printTimerSet, i8* getelementptr ([24 x i8], [24 x i8]* @ulms.name.llvm_hpvm_printTimerSet, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8**, i8*)*
  tail call void %.target(i8** %slot, i8* %name)
  ret void
}

@ulms.name.hpvm_ResetTimer = private constant [16 x i8] c"hpvm_ResetTimer\00"
@ulms.slot.hpvm_ResetTimer = private global i8* null
define void @hpvm_ResetTimer(i8* %timer) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_ResetTimer, i8* getelementptr ([16 x i8], [16 x i8]* @ulms.name.hpvm_ResetTimer, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %timer)
  ret void
}

@ulms.name.hpvm_StartTimer = private constant [16 x i8] c"hpvm_StartTimer\00"
@ulms.slot.hpvm_StartTimer = private global i8* null
define void @hpvm_StartTimer(i8* %timer) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_StartTimer, i8* getelementptr ([16 x i8], [16 x i8]* @ulms.name.hpvm_StartTimer, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %timer)
  ret void
}

@ulms.name.hpvm_StopTimer = private constant [15 x i8] c"hpvm_StopTimer\00"
@ulms.slot.hpvm_StopTimer = private global i8* null
define void @hpvm_StopTimer(i8* %timer) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_StopTimer, i8* getelementptr ([15 x i8], [15 x i8]* @ulms.name.hpvm_StopTimer, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %timer)
  ret void
}

@ulms.name.hpvm_GetElapsedTime = private constant [20 x i8] c"hpvm_GetElapsedTime\00"
@ulms.slot.hpvm_GetElapsedTime = private global i8* null
define double @hpvm_GetElapsedTime(i8* %timer) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_GetElapsedTime, i8* getelementptr ([20 x i8], [20 x i8]* @ulms.name.hpvm_GetElapsedTime, i64 0, i64 0))
  %.target = bitcast i8* %.address to double (i8*)*
  %.result = tail call double %.target(i8* %timer)
  ret double %.result
}

@ulms.name.hpvm_InitializeTimerSet = private constant [24 x i8] c"hpvm_InitializeTimerSet\00"
@ulms.slot.hpvm_InitializeTimerSet = private global i8* null
define void @hpvm_InitializeTimerSet(i8* %set) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_InitializeTimerSet, i8* getelementptr ([24 x i8], [24 x i8]* @ulms.name.hpvm_InitializeTimerSet, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %set)
  ret void
}

@ulms.name.hpvm_PrintTimerSet = private constant [19 x i8] c"hpvm_PrintTimerSet\00"
@ulms.slot.hpvm_PrintTimerSet = private global i8* null
define void @hpvm_PrintTimerSet(i8* %set) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_PrintTimerSet, i8* getelementptr ([19 x i8], [19 x i8]* @ulms.name.hpvm_PrintTimerSet, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %set)
  ret void
}

@ulms.name.hpvm_DestroyTimerSet = private constant [21 x i8] c"hpvm_DestroyTimerSet\00"
@ulms.slot.hpvm_DestroyTimerSet = private global i8* null
define void @hpvm_DestroyTimerSet(i8* %set) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_DestroyTimerSet, i8* getelementptr ([21 x i8], [21 x i8]* @ulms.name.hpvm_DestroyTimerSet, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*)*
  tail call void %.target(i8* %set)
  ret void
}

@ulms.name.hpvm_SwitchToTimer = private constant [19 x i8] c"hpvm_SwitchToTimer\00"
@ulms.slot.hpvm_SwitchToTimer = private global i8* null
define void @hpvm_SwitchToTimer(i8* %set, i32 %id) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_SwitchToTimer, i8* getelementptr ([19 x i8], [19 x i8]* @ulms.name.hpvm_SwitchToTimer, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*, i32)*
  tail call void %.target(i8* %set, i32 %id)
  ret void
}

@ulms.name.hpvm_AddSubTimer = private constant [17 x i8] c"hpvm_AddSubTimer\00"
@ulms.slot.hpvm_AddSubTimer = private global i8* null
define void @hpvm_AddSubTimer(i8* %set, i8* %label, i32 %id) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_AddSubTimer, i8* getelementptr ([17 x i8], [17 x i8]* @ulms.name.hpvm_AddSubTimer, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*, i8*, i32)*
  tail call void %.target(i8* %set, i8* %label, i32 %id)
  ret void
}

@ulms.name.hpvm_SwitchToSubTimer = private constant [22 x i8] c"hpvm_SwitchToSubTimer\00"
@ulms.slot.hpvm_SwitchToSubTimer = private global i8* null
define void @hpvm_SwitchToSubTimer(i8* %set, i8* %label, i32 %id) {
  %.address = call i8* @ulms.address(i8** @ulms.slot.hpvm_SwitchToSubTimer, i8* getelementptr ([22 x i8], [22 x i8]* @ulms.name.hpvm_SwitchToSubTimer, i64 0, i64 0))
  %.target = bitcast i8* %.address to void (i8*, i8*, i32)*
  tail call void %.target(i8* %set, i8* %label, i32 %id)
  ret void
}
