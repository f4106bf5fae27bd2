// Prints where CPython's own headers put what src/tracer/annotate/python/layout.rs reads.

#define Py_BUILD_CORE
#include <Python.h>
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

int main(void) {
  print_objects();
  print_frames();
}
