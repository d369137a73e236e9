"""The constants and layouts of the protocol between nodes and the host. docs/formats.md describes them.

This module holds only constants. The build folds them into the other modules, so no node loads it.
"""

VERSION = "0.3.0"
BUILD = "unbuilt"  # the build replaces this by a hash of the firmware's source

# Kinds of radio frame.
PING = 1  # from a tag, to measure the RSSI; it may carry a message
REPLY = 2
REPORT = 3  # a message from a tag to one anchor
BEACON = 4
UPLINK = 5  # between anchors, towards a gateway
DOWNLINK = 6  # between anchors, away from a gateway
TAG_DOWNLINK = 7  # from the last anchor to a tag
ADVERTISEMENT = 8  # sent by BLE

# Kinds of message, in its first byte. The host sends ACKS, CHUNK and UPLOAD_ACK, and nodes the others. 1 is reserved.
STATUS = 2
FETCH = 3
ACKS = 4
CHUNK = 5
FIXES = 6
DETECTIONS = 7
UNKNOWN_DEVICES = 8
UPLOAD_START = 9  # the last three transfer a tag's flash queue
UPLOAD_BLOCK = 10
UPLOAD_ACK = 11

# Byte offsets in a frame. The counter is a boot count and a sequence number; the source is the sender and the counter.
KIND_OFFSET = 2
DESTINATION_OFFSET = 3
SENDER_OFFSET = 5
COUNTER_OFFSET = 7
SIZE_OFFSET = 14
BODY_OFFSET = 24
MESSAGE_OFFSET = 32
SOURCE_BYTES = 9
SEQUENCE_BYTES = 3
MAX_SEQUENCE = 0xFFFFFF
MAX_MESSAGE_BYTES = 888  # holds the largest record
MAX_BODY_BYTES = 912  # a message, the site time and the longest route, in whole AES blocks

# A body starts with the site time, in two 32-bit words of the frame: a count of spans, and the ms within the span.
# Both stay small integers on a chip.
SPAN_WORD = 6
MS_WORD = 7
SPAN_MS = 200_000_000  # a whole number of beacon cycles; three spans are below 2^30
ERA_BITS = 12  # an era has 2^12 spans, which is 25 years
TICK_MASK = 0x3FFFFFFF

MAX_ANCHOR = 250  # tags and meters have higher node numbers
MAX_NODE = 65_535
MAX_HOPS = 6
NO_ROUTE = 255  # as a route cost
MIN_LINK_COST = 2
BEACON_CYCLE_MS = 200  # anchors send their beacons at the start of each cycle of the site clock
BEACON_SLOT_MS = 3

# A reply's message is an echo of the ping's counter, the ping's RSSI, a route cost and an optional acknowledgement.
ECHO_OFFSET = 8  # in the ping's frame; the counter's first byte is left out, so that a reply is one AES block
REPLY_RSSI_OFFSET = 6
REPLY_COST_OFFSET = 7
REPLY_BYTES = 8
# A beacon's message is a route cost, the anchor's parent, and acknowledgements.
BEACON_COST_OFFSET = 0
BEACON_PARENT_OFFSET = 1
BEACON_BYTES = 2
# A routed message starts with a hop count and that many anchor numbers. On the uplink, its origin (u16) follows.
FIRST_HOP_HEADER = "<BBH"
FIRST_HOP_HEADER_BYTES = 4
HOP_COUNT_OFFSET = 0
NEXT_HOP_OFFSET = 1
LAST_HOP_MESSAGE_OFFSET = 2

NO_POSITION = 8  # a flag in a record's status: the model classifies rooms, and gives no position
# A record ends with entries, each of which starts with a marker. An anchor's number is followed by an RSSI code.
# These markers are followed by an RSSI code and an id:
ADDRESS_ENTRY = 251
EDDYSTONE_ENTRY = 252
IBEACON_ENTRY = 253
ADDRESS_BYTES = 6
EDDYSTONE_BYTES = 16
IBEACON_BYTES = 20
# These are followed by a length and that many bytes:
ROOM_ENTRY = 254
VALUES_ENTRY = 255
PHASES_ENTRY = 0
MAX_SCAN_BYTES = 400
MAX_VALUE_BYTES = 160
PHASE_TIMES = "<5H"
PHASE_UNIT_US = 64

# An acknowledgement, and the indices of its fields. Field 0 is the node's number.
ACK = "<HHIHHB"
ACK_SESSION = 1  # the session's low 16 bits
ACK_CUMULATIVE = 2  # the host has every fix up to this number
ACK_NEWEST_OFFSET = 3  # the newest fix that the host has, less the cumulative number
ACK_BITMAP = 4  # which of the ACK_WINDOW fixes after the cumulative number the host has
ACK_FLAGS = 5
ACK_BYTES = 13
ACK_FLAGS_OFFSET = 12
ACK_WINDOW = 16
# The commands in an acknowledgement's flags.
REQUEST_STATUS = 1
REQUEST_FETCH = 2
REQUEST_SURVEY = 4
CONFIRM_FIRMWARE = 8
KEEP_AWAKE = 16  # more commands follow, so a stationary tag keeps the interval of a moving one

STATIONARY_AFTER_MS = 20_000  # a tag's interval grows after this long without motion
HEARTBEAT_RETRY_FACTOR = 3  # an unacknowledged heartbeat is repeated after this multiple of the time without motion

FETCH_HEADER = "<B8s4sI"  # FETCH, token, release id, bytes received so far
CHUNK_HEADER = "<BH8s4sII"  # CHUNK, node, token, release id, release size, offset
CHUNK_HEADER_BYTES = 23

RECORD_HEADER = "<HI"  # of a fix in a tag's backlog: its size with this header, and its time in ticks
RECORD_HEADER_BYTES = 6
RECORD_FIELD_COUNT = 7  # the LEB128 integers between a record's header and its entries
# CRC-32 of the rest, size with this header, version, session, first number, and the last fix's time in ms by the queue
# clock and by the site clock. Records follow. Once a record has held the block's i-th third-party id, later records
# refer to it by the marker MAX_ANCHOR - i, as if it were an anchor's number.
BLOCK_HEADER = "<IHBIIqq"
BLOCK_HEADER_BYTES = 31
BLOCK_CRC_BYTES = 4
BLOCK_VERSION = 1
BLOCK_QUEUE_TIME = 5  # an index into the header's fields
# Indices into a tag's queue state.
QUEUE_READ_OFFSET = 0  # the acknowledged bytes of the oldest segment
QUEUE_CLOCK_OFFSET = 1  # the queue clock less the RTC, in ms
QUEUE_BACKOFF = 2  # the count of uploads to skip
UPLOAD_HEADER = "<B8s"  # UPLOAD_START or UPLOAD_BLOCK, token; then UPLOAD_CLOCKS or a block
UPLOAD_HEADER_BYTES = 9
UPLOAD_CLOCKS = "<Iqq"  # the current session, queue clock and site clock
UPLOAD_CLOCKS_BYTES = 20
UPLOAD_ACK_FIELDS = "<BH8sB11s"  # UPLOAD_ACK, node, token, accepted, padding: anchors forward no less than CHUNK_HEADER

DETECTIONS_HEADER = "<BH"  # DETECTIONS, the scan's duration in ms
DETECTION_ENTRY = "<4sB"  # a device's code, and its RSSI code
MAX_DEVICES = 128  # their entries fit one message
CODE_BYTES = 4
DEVICE_BYTES = 25  # of a record in a listener's device file

SAMPLES = 255  # the first byte of a meter's serial message, where others have a hop count
SAMPLES_HEADER = "<BHHHHI"  # SAMPLES, nV per step, steps at full scale, us per conversion, supply mV, first time in us
SAMPLES_HEADER_BYTES = 13
SAMPLE = "<HhB"  # time since the first sample in units of 16 us, shunt voltage in steps, phase pins
SAMPLE_BYTES = 5

# The scan on which `radiofix doctor` times a kernel.
DIAGNOSTIC_ANCHOR_COUNT = 8
DIAGNOSTIC_RSSI_CODE = 115
