/* Stands where NVIDIA's driver library would, and lets Python answer for each of its functions. */

void *(*resolve)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    *function = resolve(name);
    if (status)
        *status = !*function;
    return 0;
}
