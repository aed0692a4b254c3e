// Calls a handler as XLA does on CUDA, with the structures of jaxlib's own header.
#include <string.h>

#include "xla/ffi/api/c_api.h"

struct XLA_FFI_ExecutionContext {
  void* stream;
  int ordinal;
};

static char message[1 << 16];

static XLA_FFI_Error* create_error(XLA_FFI_Error_Create_Args* args) {
  if (args->struct_size < XLA_FFI_Error_Create_Args_STRUCT_SIZE) return (XLA_FFI_Error*)"too short";
  return (XLA_FFI_Error*)strncpy(message, args->message, sizeof message - 1);
}

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  if (args->struct_size < XLA_FFI_Stream_Get_Args_STRUCT_SIZE) return (XLA_FFI_Error*)"too short";
  args->stream = args->ctx->stream;
  return NULL;
}

static XLA_FFI_Error* get_ordinal(XLA_FFI_DeviceOrdinal_Get_Args* args) {
  if (args->struct_size < XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE) return (XLA_FFI_Error*)"too short";
  args->device_ordinal = args->ctx->ordinal;
  return NULL;
}

// The traits, or -1 for a version that this header does not cover.
int traits_of(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata = {XLA_FFI_Metadata_STRUCT_SIZE};
  XLA_FFI_Metadata_Extension extension = {{XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata}, &metadata};
  XLA_FFI_CallFrame frame = {XLA_FFI_CallFrame_STRUCT_SIZE, &extension.extension_base};
  if (handler(&frame) || metadata.api_version.major_version != XLA_FFI_API_MAJOR) return -1;
  return metadata.api_version.minor_version <= XLA_FFI_API_MINOR ? (int)metadata.traits : -1;
}

// Each row of `rows` is a buffer: its address, whether it holds floats, its rank and up to five extents.
const char* execute(XLA_FFI_Handler* handler, void* stream, int ordinal, const char* text, int64_t (*rows)[8],
                    int operands, int results) {
  XLA_FFI_Buffer buffers[operands + results];
  void* pointers[operands + results];
  for (int k = 0; k < operands + results; k++) {
    XLA_FFI_DataType type = rows[k][1] ? XLA_FFI_DataType_F32 : XLA_FFI_DataType_S32;
    buffers[k] = (XLA_FFI_Buffer){XLA_FFI_Buffer_STRUCT_SIZE, NULL, type, (void*)rows[k][0], rows[k][2], &rows[k][3]};
    pointers[k] = &buffers[k];
  }
  XLA_FFI_Api api = {XLA_FFI_Api_STRUCT_SIZE, .XLA_FFI_Error_Create = create_error, .XLA_FFI_Stream_Get = get_stream,
                     .XLA_FFI_DeviceOrdinal_Get = get_ordinal};
  XLA_FFI_ExecutionContext context = {stream, ordinal};
  XLA_FFI_ByteSpan value = {text, strlen(text)};
  void* values[] = {&value};
  XLA_FFI_CallFrame frame = {XLA_FFI_CallFrame_STRUCT_SIZE, NULL, &api, &context, XLA_FFI_ExecutionStage_EXECUTE,
                             .args = {.size = operands, .args = pointers},
                             .rets = {.size = results, .rets = pointers + operands},
                             .attrs = {.size = 1, .attrs = values}};
  return (const char*)handler(&frame);
}
