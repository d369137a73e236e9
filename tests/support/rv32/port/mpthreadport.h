// There is one thread. Threading is enabled because the chip's interpreter also pays for its lock and its state.

typedef int mp_thread_mutex_t;
