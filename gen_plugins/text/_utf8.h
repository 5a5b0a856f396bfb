/* UTF-8 for a handful of bytes, on which Python's decoder spends most of its time setting up. */
#include <Python.h>

/* Decodes as errors="replace" does, but stops before a last character that may yet be completed.
   `characters` has room for `size`. Returns how many it got, and sets `used` to the bytes read. */
static inline Py_ssize_t decode_utf8(
    const char *data, Py_ssize_t size, Py_UCS4 *characters, Py_ssize_t *used
) {
    const unsigned char *bytes = (const unsigned char *)data;
    Py_ssize_t count = 0, next = 0;
    for (*used = 0; next < size; *used = next) {
        unsigned lead = bytes[next++];
        if (lead < 0xC2 || lead > 0xF4) {
            characters[count++] = lead < 0x80 ? lead : 0xFFFD;
            continue;
        }
        int missing = 1 + (lead >= 0xE0) + (lead >= 0xF0);
        Py_UCS4 value = lead & (0x3F >> missing);
        /* The second byte's range rules out overlong forms, surrogates and all past U+10FFFF. */
        unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
        unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
        for (; missing && next < size && low <= bytes[next] && bytes[next] <= high; missing--) {
            value = value << 6 | (bytes[next++] & 0x3F);
            low = 0x80, high = 0xBF;
        }
        if (missing && next == size) break;
        characters[count++] = missing ? 0xFFFD : value;
    }
    return count;
}
