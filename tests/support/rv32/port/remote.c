// The board's modules, as proxies of the stubs that bridge.py serves on standard input and output.
//
// bridge.py describes the messages. Encoding and transport are not counted as instructions, and use no Python heap.
// A result is allocated, and counted, as a driver's would be.

#include <string.h>

#include "py/mphal.h"
#include "py/objarray.h"
#include "py/objlist.h"
#include "py/objstr.h"
#include "py/objtuple.h"
#include "py/stream.h"

#include "port.h"

#define MAX_MESSAGE_BYTES 32768
#define MAX_HANDLES 65536
#define MAX_CALLBACKS 8
#define MAX_CALLBACK_ARGUMENTS 2
#define ARENA_BYTES 1024

typedef struct remote_object {
    mp_obj_base_t base;
    uint32_t handle;
} remote_object;

static const mp_obj_type_t remote_type;
static remote_object remote_objects[MAX_HANDLES];
static uint32_t callback_owners[MAX_CALLBACKS]; // the handle of the function that each callback was passed to
static byte message[MAX_MESSAGE_BYTES], *cursor;

MP_REGISTER_ROOT_POINTER(mp_obj_t callbacks[8]);
MP_REGISTER_ROOT_POINTER(mp_obj_t peers_table);
MP_REGISTER_ROOT_POINTER(void *receive_ring);

// The handles are the indices in bridge.py's list of fixed objects.
const remote_object board_object = {{&remote_type}, 0};
const remote_object mp_sys_stdin_obj = {{&remote_type}, 1};
const remote_object mp_sys_stdout_obj = {{&remote_type}, 1};
const remote_object mp_sys_stderr_obj = {{&remote_type}, 1};
const remote_object bluetooth_module = {{&remote_type}, 2};
const remote_object cryptolib_module = {{&remote_type}, 3};
const remote_object esp32_module = {{&remote_type}, 4};
const remote_object espnow_module = {{&remote_type}, 5};
const remote_object machine_module = {{&remote_type}, 6};
const remote_object network_module = {{&remote_type}, 7};
const remote_object select_module = {{&remote_type}, 8};
const remote_object time_module = {{&remote_type}, 9};

// As on the chip, importing an extensible module first searches sys.path. The chip's espnow is a frozen module,
// for which an import also searches.
MP_REGISTER_EXTENSIBLE_MODULE(MP_QSTR_bluetooth, bluetooth_module);
MP_REGISTER_EXTENSIBLE_MODULE(MP_QSTR_cryptolib, cryptolib_module);
MP_REGISTER_MODULE(MP_QSTR_esp32, esp32_module);
MP_REGISTER_EXTENSIBLE_MODULE(MP_QSTR_espnow, espnow_module);
MP_REGISTER_EXTENSIBLE_MODULE(MP_QSTR_machine, machine_module);
MP_REGISTER_MODULE(MP_QSTR_network, network_module);
MP_REGISTER_EXTENSIBLE_MODULE(MP_QSTR_select, select_module);
MP_REGISTER_EXTENSIBLE_MODULE(MP_QSTR_time, time_module);

int call_linux(int number, int first, const void *second, int third) {
    register int a0 __asm__("a0") = first;
    register const void *a1 __asm__("a1") = second;
    register int a2 __asm__("a2") = third;
    register int a7 __asm__("a7") = number;
    __asm__ volatile ("ecall" : "+r" (a0) : "r" (a1), "r" (a2), "r" (a7) : "memory");
    return a0;
}

static void raise_counted(const mp_obj_type_t *type, mp_rom_error_text_t text) {
    RESUME_COUNTING();
    mp_raise_msg(type, text);
}

// Encoding

static void put_raw(const void *data, size_t size) {
    if (cursor + size > message + MAX_MESSAGE_BYTES) {
        raise_counted(&mp_type_ValueError, MP_ERROR_TEXT("arguments exceed MAX_MESSAGE_BYTES"));
    }
    memcpy(cursor, data, size);
    cursor += size;
}

static void put_header(byte tag, uint32_t word) {
    put_raw(&tag, 1);
    put_raw(&word, sizeof(word));
}

static void put_data(byte tag, const void *data, size_t size) {
    put_header(tag, size);
    put_raw(data, size);
}

static uint32_t store_callback(mp_obj_t callback, uint32_t owner) {
    for (size_t i = 0; i < MAX_CALLBACKS; i++) {
        if (!callback_owners[i] || callback_owners[i] == owner) {
            callback_owners[i] = owner;
            MP_STATE_VM(callbacks)[i] = callback;
            return i;
        }
    }
    raise_counted(&mp_type_ValueError, MP_ERROR_TEXT("more than MAX_CALLBACKS handlers"));
}

static void put_value(mp_obj_t value, uint32_t callee) {
    mp_buffer_info_t buffer;
    if (value == mp_const_none) {
        put_header('N', 0);
    } else if (mp_obj_is_bool(value)) {
        put_header('B', value == mp_const_true);
    } else if (mp_obj_is_int(value)) {
        put_header('i', mp_obj_int_get_checked(value));
    } else if (mp_obj_is_float(value)) {
        float number = mp_obj_get_float(value);
        put_data('f', &number, sizeof(number));
    } else if (mp_obj_is_type(value, &remote_type)) {
        put_header('o', ((remote_object *)MP_OBJ_TO_PTR(value))->handle);
    } else if (mp_get_buffer(value, &buffer, MP_BUFFER_WRITE)) {
        put_data('w', buffer.buf, buffer.len);
    } else if (mp_get_buffer(value, &buffer, MP_BUFFER_READ)) {
        put_data(mp_obj_is_str(value) ? 's' : 'b', buffer.buf, buffer.len);
    } else if (mp_obj_is_callable(value)) {
        put_header('c', store_callback(value, callee));
    } else {
        size_t count;
        mp_obj_t *items;
        mp_obj_get_array(value, &count, &items);
        put_header(mp_obj_is_type(value, &mp_type_list) ? 'l' : 't', count);
        for (size_t i = 0; i < count; i++) {
            put_value(items[i], callee);
        }
    }
}

static void begin_message(byte kind, uint32_t word) {
    PAUSE_COUNTING();
    usage_t usage = get_usage();
    cursor = message + sizeof(uint32_t);
    put_raw(&usage, sizeof(usage));
    put_header(kind, word);
}

// Decoding

static uint32_t take_word(void) {
    cursor += sizeof(uint32_t);
    return cursor[-4] | cursor[-3] << 8 | cursor[-2] << 16 | cursor[-1] << 24;
}

static byte *take_raw(size_t size) {
    return (cursor += size) - size;
}

// Returns memory for an object that a driver would keep on its stack or reuse. Later calls overwrite it.
static void *borrow_memory(size_t size) {
    static uint32_t arena[ARENA_BYTES / sizeof(uint32_t)];
    static size_t used_words;
    size_t word_count = (size + 3) / sizeof(uint32_t);
    used_words = (used_words + word_count > MP_ARRAY_SIZE(arena) ? 0 : used_words) + word_count;
    return arena + used_words - word_count;
}

// Returns the one bytes object for a peer's address, and adds the peer to a table as ESP-NOW's driver does.
static mp_obj_t find_or_add_peer(const byte *address, size_t size) {
    if (!MP_STATE_VM(peers_table)) {
        MP_STATE_VM(peers_table) = mp_obj_new_dict(0);
    }
    mp_map_t *map = mp_obj_dict_get_map(MP_STATE_VM(peers_table));
    mp_obj_str_t key = {{&mp_type_bytes}, 0, size, address};
    mp_map_elem_t *entry = mp_map_lookup(map, MP_OBJ_FROM_PTR(&key), MP_MAP_LOOKUP);
    if (!entry) {
        mp_obj_t rssi_and_time = mp_obj_new_list(2, NULL);
        entry = mp_map_lookup(map, mp_obj_new_bytes(address, size), MP_MAP_LOOKUP_ADD_IF_NOT_FOUND);
        entry->value = rssi_and_time;
    }
    return entry->key;
}

static mp_obj_t take_value(void);

static mp_obj_t allocate_value(byte tag, uint32_t word) {
    if (tag == 'l' || tag == 't') {
        return tag == 'l' ? mp_obj_new_list(word, NULL) : mp_obj_new_tuple(word, NULL);
    }
    const byte *data = take_raw(word);
    union { float real; int64_t integer; } number;
    switch (tag) {
        case 'f':
            memcpy(&number, data, word);
            return mp_obj_new_float(number.real);
        case 'q':
            memcpy(&number, data, word);
            return mp_obj_new_int_from_ll(number.integer);
        case 's':
            return mp_obj_new_str((const char *)data, word);
        case 'p':
            return find_or_add_peer(data, word);
        default:
            return mp_obj_new_bytes(data, word);
    }
}

static mp_obj_t take_value(void) {
    byte tag = *cursor++;
    uint32_t word = take_word();
    mp_obj_t value;
    switch (tag) {
        case 'N':
            return mp_const_none;
        case 'B':
            return mp_obj_new_bool(word);
        case 'i':
            return MP_OBJ_NEW_SMALL_INT((mp_int_t)word);
        case 'o':
            remote_objects[word] = (remote_object) {{&remote_type}, word};
            return MP_OBJ_FROM_PTR(&remote_objects[word]);
        case 'm': {
            mp_obj_array_t *view = borrow_memory(sizeof(mp_obj_array_t));
            mp_obj_memoryview_init(view, 'B', 0, word, memcpy(borrow_memory(word), take_raw(word), word));
            return MP_OBJ_FROM_PTR(view);
        }
        case 'T': {
            mp_obj_tuple_t *tuple = borrow_memory(sizeof(mp_obj_tuple_t) + word * sizeof(mp_obj_t));
            tuple->base.type = &mp_type_tuple;
            tuple->len = word;
            value = MP_OBJ_FROM_PTR(tuple);
            break;
        }
        default:
            RESUME_COUNTING();
            value = allocate_value(tag, word);
            PAUSE_COUNTING();
    }
    if (tag == 'l' || tag == 't' || tag == 'T') {
        size_t count;
        mp_obj_t *items;
        mp_obj_get_array(value, &count, &items);
        for (size_t i = 0; i < count; i++) {
            items[i] = take_value();
        }
    }
    return value;
}

// Applies what the stub changed in the argument `value`, and returns it or its replacement.
static mp_obj_t take_update(mp_obj_t value) {
    byte tag = *cursor;
    if (tag != '=' && tag != 'L' && tag != 'W') {
        return take_value();
    }
    cursor++;
    uint32_t size = take_word();
    if (tag == 'L') {
        mp_obj_list_t *list = MP_OBJ_TO_PTR(value);
        for (size_t i = 0; i < size; i++) {
            list->items[i] = take_update(list->items[i]);
        }
    } else if (tag == 'W') {
        mp_buffer_info_t buffer;
        mp_get_buffer_raise(value, &buffer, MP_BUFFER_WRITE);
        memcpy(buffer.buf, take_raw(size), size);
        if (size != buffer.len) { // ESPNow.recvinto sets a bytearray's length, within its capacity
            mp_obj_array_t *array = MP_OBJ_TO_PTR(value);
            array->free = array->free + array->len - size;
            array->len = size;
        }
    }
    return value;
}

// Transport

static void send_message(void) {
    uint32_t size = cursor - message - sizeof(size);
    memcpy(message, &size, sizeof(size));
    for (byte *next = message; next < cursor;) {
        int sent_size = call_linux(SYSCALL_WRITE, 1, next, cursor - next);
        if (sent_size <= 0) {
            call_linux(SYSCALL_EXIT, 0, NULL, 0);
        }
        next += sent_size;
    }
}

// Reads one message, and exits when the stubs' process has ended.
static void receive_message(void) {
    size_t size = 0;
    do {
        int received_size = call_linux(SYSCALL_READ, 0, message + size, MAX_MESSAGE_BYTES - size);
        if (received_size <= 0) {
            call_linux(SYSCALL_EXIT, 0, NULL, 0);
        }
        size += received_size;
        cursor = message;
    } while (size < sizeof(uint32_t) || size < sizeof(uint32_t) + take_word());
}

// Calls a handler, and returns None or the name of the exception that it raised.
static mp_obj_t run_callback(mp_obj_t callback) {
    mp_obj_t arguments[MAX_CALLBACK_ARGUMENTS];
    size_t count = take_word();
    for (size_t i = 0; i < count; i++) {
        arguments[i] = take_value();
    }
    nlr_buf_t handler;
    RESUME_COUNTING();
    if (nlr_push(&handler) == 0) {
        mp_call_function_n_kw(callback, count, 0, arguments);
        nlr_pop();
        return mp_const_none;
    }
    return MP_OBJ_NEW_QSTR(mp_obj_get_type(MP_OBJ_FROM_PTR(handler.ret_val))->name);
}

// Sends the message, and serves requests until the reply arrives. Returns the reply's kind.
static byte exchange_messages(void) {
    for (;;) {
        send_message();
        receive_message();
        byte kind = *cursor++;
        uint32_t word = take_word();
        mp_obj_t result = mp_const_none;
        if (kind == 'C') {
            result = run_callback(MP_STATE_VM(callbacks)[word]);
        } else if (kind == 'X') {
            RESUME_COUNTING();
            result = execute_source((const char *)cursor, word);
        } else if (kind == 'A') {
            RESUME_COUNTING();
            MP_STATE_VM(receive_ring) = NULL;
            MP_STATE_VM(receive_ring) = m_malloc_maybe(word);
        } else {
            SEND_HINT(HINT_ADD_COUNT, word, 0);
            return kind;
        }
        begin_message('R', 0);
        put_value(result, 0);
    }
}

// Returns the result of the request in `message`, or MP_OBJ_NULL for a missing attribute, or raises its exception.
static mp_obj_t finish_request(size_t argument_count, const mp_obj_t *arguments) {
    byte kind = exchange_messages();
    if (kind == 'E') {
        mp_obj_t name = take_value();
        mp_obj_tuple_t *values = MP_OBJ_TO_PTR(take_value());
        RESUME_COUNTING();
        nlr_raise(mp_call_function_n_kw(mp_load_global(mp_obj_str_get_qstr(name)), values->len, 0, values->items));
    }
    for (size_t i = 0; i < argument_count; i++) {
        take_update(arguments[i]);
    }
    mp_obj_t result = kind == 'M' ? MP_OBJ_NULL : take_value();
    RESUME_COUNTING();
    return result;
}

void serve_requests(void) {
    begin_message('R', 0);
    put_value(mp_const_none, 0);
    exchange_messages();
}

// The proxy type

static uint32_t get_handle(mp_obj_t self) {
    return ((remote_object *)MP_OBJ_TO_PTR(self))->handle;
}

static void load_remote_attribute(mp_obj_t self, qstr name, mp_obj_t *destination) {
    if (destination[0] == MP_OBJ_NULL) {
        begin_message('G', get_handle(self));
        put_value(MP_OBJ_NEW_QSTR(name), 0);
        destination[0] = finish_request(0, NULL);
    }
}

static mp_obj_t call_remote(mp_obj_t self, size_t positional_count, size_t keyword_count, const mp_obj_t *arguments) {
    begin_message('C', get_handle(self));
    put_header('i', positional_count);
    put_header('t', positional_count + 2 * keyword_count);
    for (size_t i = 0; i < positional_count + 2 * keyword_count; i++) {
        put_value(arguments[i], get_handle(self));
    }
    return finish_request(positional_count, arguments);
}

static mp_obj_t apply_remote_operator(mp_unary_op_t operator, mp_obj_t self) {
    if (operator == MP_UNARY_OP_LEN) {
        return mp_call_function_1(mp_load_attr(MP_OBJ_FROM_PTR(&board_object), MP_QSTR_len), self);
    }
    return operator == MP_UNARY_OP_BOOL ? mp_const_true : MP_OBJ_NULL;
}

void mp_hal_stdout_tx_strn_cooked(const char *text, size_t size) {
    mp_obj_str_t data = {{&mp_type_bytes}, 0, size, (const byte *)text};
    mp_call_function_1(mp_load_attr(MP_OBJ_FROM_PTR(&board_object), MP_QSTR_print), MP_OBJ_FROM_PTR(&data));
}

static mp_uint_t write_console(mp_obj_t self, const void *text, mp_uint_t size, int *error) {
    mp_hal_stdout_tx_strn_cooked(text, size);
    return size;
}

static const mp_stream_p_t console_protocol = {.write = write_console, .is_text = true};

static MP_DEFINE_CONST_OBJ_TYPE(
    remote_type, MP_QSTR_Remote, MP_TYPE_FLAG_NONE,
    attr, load_remote_attribute, call, call_remote, unary_op, apply_remote_operator, protocol, &console_protocol);
