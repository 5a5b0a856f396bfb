/* Reads a small int without a call, which would cost as much as the rest of a bulk decode. */
#include <Python.h>

/* The value of a plain, non-negative int of one digit (30 bits), or -1 for any other object. */
static inline Py_ssize_t small_id(PyObject *item) {
    if (!PyLong_CheckExact(item)) return -1;
#if PY_VERSION_HEX >= 0x030C0000
    if (!PyUnstable_Long_IsCompact((PyLongObject *)item)) return -1;
    Py_ssize_t value = PyUnstable_Long_CompactValue((PyLongObject *)item);
    return value < 0 ? -1 : value;
#else
    if (Py_SIZE(item) == 1) return ((PyLongObject *)item)->ob_digit[0];
    return Py_SIZE(item) == 0 ? 0 : -1;
#endif
}
