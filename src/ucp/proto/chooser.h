/*
 * Chooses how the long messages of one size class come from a local peer. Which scheme is quickest
 * depends on the processor, on whose cache holds the data, and on whether the sender has a core to
 * spare, so it is measured. This file is only the policy: it reads no clock and sends nothing.
 *
 * What counts is the pace at which messages end, since that includes what a scheme costs the sender
 * and the application. Where messages are far apart, it is the time that each takes by itself.
 *
 * Messages are timed in laps. Now and then one lap checks the scheme in force. If its cost has
 * changed, or after a number of checks, a round gives each other scheme a lap. One that wins
 * clearly has to win again, against a second lap of the scheme in force.
 */
#ifndef UCP_PROTO_CHOOSER_H
#define UCP_PROTO_CHOOSER_H

#include <ucs/config/settings.h>
#include <ucs/sys/arith.h>

BEGIN_C_DECLS

typedef enum {
    UCP_CHOOSER_CHECKING, /* a zeroed chooser starts here, with the pipeline */
    UCP_CHOOSER_TRYING,
    UCP_CHOOSER_CONFIRMING,
    UCP_CHOOSER_RESTING
} ucp_chooser_phase_t;

typedef struct {
    uint8_t scheme;    /* the ucs_scheme_t by which the next messages should come */
    uint8_t best;      /* the one in force outside a round */
    uint8_t phase;     /* ucp_chooser_phase_t */
    bool has_settled;  /* the first messages of this lap, which are not counted, have passed */
    bool is_large;     /* the last message was long enough for streaming stores */
    uint16_t strays;   /* messages of this lap that were under way by another scheme */
    uint16_t checks;   /* since the last round */
    uint16_t patience; /* the checks after which a round is due anyway */
    float waste;       /* the laps' worth of time that the last round lost */
    float reference;   /* the best scheme's cost in that round */
    float costs[UCS_SCHEME_COUNT]; /* ns for a byte, in each scheme's last lap; 0 if it had none */
    uint32_t weight;               /* of the messages so far in this lap or rest */
    uint64_t bytes;
    uint64_t busy_ns;  /* in which one of them was under way */
    uint64_t start_ns; /* 0 until a message has ended, from which the next can be timed */
    uint64_t last_ns;
    uint64_t longest_ns; /* from the end of one to the end of the next */
    size_t longest_bytes;
} ucp_chooser_t;

/* A message that has arrived whole. The times may be 0 unless ucp_chooser_is_timing. */
typedef struct {
    size_t length;
    ucs_scheme_t scheme;
    uint64_t began_ns;
    uint64_t ended_ns;
} ucp_sample_t;

/* From here a message leaves nothing in the caches, so its own time is its cost: it is a whole lap.
 */
#define UCP_CHOOSER_HUGE (32 * UCS_MIB)

static inline bool ucp_chooser_is_timing(const ucp_chooser_t *chooser, size_t length)
{
    return chooser->phase != UCP_CHOOSER_RESTING || length >= UCP_CHOOSER_HUGE;
}

/* May change `scheme` and `best`. */
void ucp_chooser_observe(ucp_chooser_t *chooser, const ucp_sample_t *sample);

END_C_DECLS

#endif
