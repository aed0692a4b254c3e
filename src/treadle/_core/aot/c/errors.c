/* A function that fails returns a status, and leaves its message for the calling thread. */

static __thread char last_error[1024];

const char* TREADLE_LAST_ERROR(void) { return last_error; }

__attribute__((format(printf, 2, 3))) static TreadleStatus fail(TreadleStatus status, const char* format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(last_error, sizeof last_error, format, values);
    va_end(values);
    return status;
}

/* A few words for a message. They last until the next are asked for. */
__attribute__((format(printf, 1, 2))) static const char* phrase(const char* format, ...) {
    static __thread char words[80];
    va_list values;
    va_start(values, format);
    vsnprintf(words, sizeof words, format, values);
    va_end(values);
    return words;
}

#define TRY(call)                           \
    do {                                    \
        const TreadleStatus status_ = call; \
        if (status_) return status_;        \
    } while (0)
#define REQUIRE(condition, ...) \
    if (!(condition)) return fail(TREADLE_VALUE_ERROR, __VA_ARGS__)
#define REQUIRE_OF_LAUNCH(condition, why, ...) \
    REQUIRE(condition, "cannot launch kernel '%s': " why, kernel->name, ##__VA_ARGS__)
#define REQUIRE_OF_ARGUMENT(condition, status, why, ...)                                                    \
    if (!(condition))                                                                                       \
    return fail(status, "argument '%s' of kernel '%s' must be %s, but " why, parameter->name, kernel->name, \
                parameter->expected, ##__VA_ARGS__)
