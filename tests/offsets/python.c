// Prints where CPython's own headers put what src/tracer/annotate/python/layout lists.

#define Py_BUILD_CORE
#include <Python.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#include <stddef.h>

#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

#define PRINT(name, value) printf(name " %zu\n", (size_t)(value))

static void print_objects(void) {
  PRINT("object_type", offsetof(PyObject, ob_type));
  PRINT("bytes_length", offsetof(PyBytesObject, ob_base.ob_size));
  PRINT("bytes_data", offsetof(PyBytesObject, ob_sval));
  PRINT("string_length", offsetof(PyASCIIObject, length));
  PRINT("string_state", offsetof(PyASCIIObject, state));
  // A bit-field has no offset, so its place shows in the first byte of a state that has it alone.
  static const PyASCIIObject compact = {.state.compact = 1}, ascii = {.state.ascii = 1};
  PRINT("is_compact", *(const unsigned char *)&compact.state);
  PRINT("is_ascii", *(const unsigned char *)&ascii.state);
  PRINT("ascii_header", sizeof(PyASCIIObject));
  PRINT("compact_header", sizeof(PyCompactUnicodeObject));
  PRINT("file", offsetof(PyCodeObject, co_filename));
  PRINT("first_line", offsetof(PyCodeObject, co_firstlineno));
}

#if PY_MINOR_VERSION < 11

static void print_frames(void) {
  PRINT("name", offsetof(PyCodeObject, co_name));
#if PY_MINOR_VERSION < 10
  PRINT("line_table", offsetof(PyCodeObject, co_lnotab));
#else
  PRINT("line_table", offsetof(PyCodeObject, co_linetable));
#endif
  PRINT("top_frame", offsetof(PyThreadState, frame));
  PRINT("caller", offsetof(PyFrameObject, f_back));
  PRINT("code", offsetof(PyFrameObject, f_code));
  PRINT("position", offsetof(PyFrameObject, f_lasti));
}

#else

#if PY_MINOR_VERSION < 13
#define current_frame_in_thread cframe
#define f_executable f_code
#define instr_ptr prev_instr
#else
#define current_frame_in_thread current_frame
#endif

static void print_frames(void) {
  PRINT("name", offsetof(PyCodeObject, co_qualname));
  PRINT("line_table", offsetof(PyCodeObject, co_linetable));
  PRINT("top_frame", offsetof(PyThreadState, current_frame_in_thread));
  PRINT("caller", offsetof(_PyInterpreterFrame, previous));
  PRINT("code", offsetof(_PyInterpreterFrame, f_executable));
  PRINT("position", offsetof(_PyInterpreterFrame, instr_ptr));
  PRINT("bytecode", offsetof(PyCodeObject, co_code_adaptive));
  PRINT("first_traceable", offsetof(PyCodeObject, _co_firsttraceable));
  PRINT("owner", offsetof(_PyInterpreterFrame, owner));
  PRINT("owned_by_generator", FRAME_OWNED_BY_GENERATOR);
  PRINT("first_owner_without_code", FRAME_OWNED_BY_FRAME_OBJECT + 1);
#if PY_MINOR_VERSION < 13
  PRINT("in_c_frame", offsetof(_PyCFrame, current_frame));
#endif
#if PY_MINOR_VERSION >= 12
  PRINT("code_version", offsetof(PyCodeObject, co_version));
#endif
}

#endif

// The rest is read only from other threads.
static void print_threads(void) {
#if PY_MINOR_VERSION < 11
  PRINT("first_thread", offsetof(PyInterpreterState, tstate_head));
#else
  PRINT("first_thread", offsetof(PyInterpreterState, threads.head));
#endif
  PRINT("previous_thread", offsetof(PyThreadState, prev));
  PRINT("next_thread", offsetof(PyThreadState, next));
  PRINT("thread_interpreter", offsetof(PyThreadState, interp));
  PRINT("pthread", offsetof(PyThreadState, thread_id));
#if PY_MINOR_VERSION < 10
  PRINT("frame_state", offsetof(PyFrameObject, f_executing));
  PRINT("executing", 1);
#elif PY_MINOR_VERSION < 11
  PRINT("frame_state", offsetof(PyFrameObject, f_state));
  PRINT("executing", FRAME_EXECUTING);
#else
  PRINT("data_stack_chunk", offsetof(PyThreadState, datastack_chunk));
  PRINT("data_stack_top", offsetof(PyThreadState, datastack_top));
  PRINT("data_stack_limit", offsetof(PyThreadState, datastack_limit));
  PRINT("previous_chunk", offsetof(_PyStackChunk, previous));
  PRINT("first_frame_in_chunk", offsetof(_PyStackChunk, data[1]));
  PRINT("owned_by_thread", FRAME_OWNED_BY_THREAD);
  PRINT("code_length", offsetof(PyCodeObject, ob_base.ob_size));
#endif
}

static void print_gil_and_collector(void) {
#if PY_MINOR_VERSION < 12
  PRINT("gil_in_runtime", offsetof(_PyRuntimeState, ceval.gil));
#else
  PRINT("gil_pointer", offsetof(PyInterpreterState, ceval.gil));
#endif
  PRINT("gil_interval", offsetof(struct _gil_runtime_state, interval));
  PRINT("gil_holder", offsetof(struct _gil_runtime_state, last_holder));
  PRINT("gil_locked", offsetof(struct _gil_runtime_state, locked));
  PRINT("gil_cond", offsetof(struct _gil_runtime_state, cond));
  PRINT("collecting", offsetof(PyInterpreterState, gc.collecting));
#if PY_MINOR_VERSION < 13
  PRINT("generations", offsetof(PyInterpreterState, gc.generations));
  PRINT("youngest_generation", offsetof(PyInterpreterState, gc.generation0));
#endif
}

static void print_debug_offsets(void) {
#if PY_MINOR_VERSION >= 13
#define PRINT_ENTRY(name, entry) \
  PRINT("debug_" name, offsetof(_PyRuntimeState, debug_offsets.entry))
  PRINT_ENTRY("first_thread", interpreter_state.threads_head);
  PRINT_ENTRY("gil_pointer", interpreter_state.ceval_gil);
  PRINT_ENTRY("collector", interpreter_state.gc);
  PRINT_ENTRY("collecting", gc.collecting);
  PRINT_ENTRY("top_frame", thread_state.current_frame);
  PRINT_ENTRY("pthread", thread_state.thread_id);
  PRINT_ENTRY("data_stack_chunk", thread_state.datastack_chunk);
  PRINT_ENTRY("caller", interpreter_frame.previous);
  PRINT_ENTRY("position", interpreter_frame.instr_ptr);
  PRINT_ENTRY("owner", interpreter_frame.owner);
  PRINT_ENTRY("file", code_object.filename);
  PRINT_ENTRY("name", code_object.qualname);
  PRINT_ENTRY("line_table", code_object.linetable);
  PRINT_ENTRY("first_line", code_object.firstlineno);
  PRINT_ENTRY("bytecode", code_object.co_code_adaptive);
#endif
}

int main(void) {
  print_objects();
  print_frames();
  print_threads();
  print_gil_and_collector();
  print_debug_offsets();
}
