#include <ucp/proto/chooser.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/copy.h>

/* A message weighs its length, within these bounds. So a lap has from 2 to 64 messages. */
#define LAP (8 * UCS_MIB)
#define MIN_WEIGHT (LAP / 64)
#define MAX_WEIGHT (LAP / 2)

/* What passes before a lap, while the caches and the peer adjust to the scheme. */
#define SETTLING (LAP / 4)
#define MAX_STRAYS 256

/* Shorter messages seldom outgrow the caches, however many are under way. */
#define MIN_STREAMED (512 * UCS_KIB)

#define LAPS_PER_CHECK 8
#define MIN_PATIENCE 4
#define MAX_PATIENCE 64

/* Rounds lose about this share of the time at most, while the traffic stays as it is. */
#define WASTE_SHARE 0.02f

/* Ratios of costs. */
#define CLEAR_WIN 0.93f
#define CHANGE 1.3f

/* A trial is cut short once it has lost this share of a lap's time. */
#define HOPELESS 0.125f

/* Messages are far apart when the pauses between them are this many times as long as they. */
#define SPARSE 8

static void begin(ucp_chooser_t *chooser, ucp_chooser_phase_t phase, unsigned scheme)
{
    chooser->phase = phase;
    chooser->scheme = (uint8_t)scheme;
    chooser->has_settled = false;
    chooser->strays = 0;
    chooser->weight = 0;
    chooser->start_ns = 0;
}

static void time_from(ucp_chooser_t *chooser, uint64_t now_ns)
{
    chooser->start_ns = now_ns;
    chooser->bytes = chooser->busy_ns = chooser->longest_ns = 0;
}

static float cost_so_far(const ucp_chooser_t *chooser)
{
    uint64_t spent = chooser->last_ns - chooser->start_ns;
    uint64_t bytes = chooser->bytes;

    /* One interval that outweighs several others together is an interruption. */
    if (chooser->longest_ns > spent / 2 && bytes >= 4 * chooser->longest_bytes) {
        spent -= chooser->longest_ns;
        bytes -= chooser->longest_bytes;
    }

    float pace = (float)(spent + 1) / (float)bytes;
    float alone = (float)(SPARSE * chooser->busy_ns + 1) / (float)chooser->bytes;
    return pace < alone ? pace : alone;
}

static unsigned cheapest(const ucp_chooser_t *chooser)
{
    unsigned winner = chooser->best;
    float to_beat = chooser->costs[winner] * CLEAR_WIN;

    for (unsigned scheme = 0; scheme < UCS_SCHEME_COUNT; scheme++) {
        if (chooser->costs[scheme] > 0 && chooser->costs[scheme] < to_beat) {
            winner = scheme;
            to_beat = chooser->costs[scheme];
        }
    }
    return winner;
}

static void end_round(ucp_chooser_t *chooser)
{
    unsigned winner = cheapest(chooser);
    size_t patience = winner == chooser->best ? 2 * chooser->patience : 0;
    size_t affordable = (size_t)(chooser->waste / WASTE_SHARE / LAPS_PER_CHECK);

    chooser->patience =
        (uint16_t)ucs_size_clamp(ucs_size_max(patience, affordable), MIN_PATIENCE, MAX_PATIENCE);
    chooser->checks = 0;
    chooser->best = (uint8_t)winner;
    chooser->reference = chooser->costs[winner];
    begin(chooser, UCP_CHOOSER_RESTING, winner);
}

static bool could_win(const ucp_chooser_t *chooser, unsigned scheme)
{
    /* Two cores can do no more than halve the time of a read. */
    if (scheme == UCS_SCHEME_SPLIT)
        return chooser->costs[UCS_SCHEME_READ] < 2 * chooser->costs[chooser->best];
    return scheme != UCS_SCHEME_STREAMING || (UCS_HAS_STREAMING_COPY && chooser->is_large);
}

static void try_next(ucp_chooser_t *chooser)
{
    unsigned next = chooser->scheme;

    while ((next = (next + 1) % UCS_SCHEME_COUNT) != chooser->best && !could_win(chooser, next))
        chooser->costs[next] = 0;
    if (next != chooser->best)
        begin(chooser, UCP_CHOOSER_TRYING, next);
    else if (cheapest(chooser) != chooser->best)
        begin(chooser, UCP_CHOOSER_CONFIRMING, next);
    else
        end_round(chooser);
}

/* Unsteady traffic seems to change at every check, so that alone must not bring on every round. */
static bool is_round_due(const ucp_chooser_t *chooser, float cost)
{
    bool has_changed = cost > chooser->reference * CHANGE || cost * CHANGE < chooser->reference;

    return chooser->checks > chooser->patience ||
           (has_changed && (float)chooser->checks >= 2 * chooser->waste);
}

static void end_lap(ucp_chooser_t *chooser, float cost)
{
    float in_force = chooser->costs[chooser->best];

    /* An interruption can make a lap any amount slower, but nothing makes one quicker. */
    if (chooser->phase != UCP_CHOOSER_CONFIRMING || cost < in_force)
        chooser->costs[chooser->scheme] = cost;

    chooser->checks += chooser->phase == UCP_CHOOSER_CHECKING;
    if (chooser->phase == UCP_CHOOSER_CONFIRMING) {
        end_round(chooser);
    } else if (chooser->phase == UCP_CHOOSER_TRYING) {
        /* As many as were under way at its start are still to come at its end. */
        size_t weight =
            chooser->weight + (chooser->has_settled ? SETTLING : 0) + chooser->strays * MIN_WEIGHT;
        float laps = (float)weight / LAP;

        chooser->waste += cost > in_force ? (cost / in_force - 1) * laps : 0;
        try_next(chooser);
    } else if (in_force == 0) {
        /* The very first lap has found cold caches and fresh pages. */
        begin(chooser, UCP_CHOOSER_CHECKING, chooser->best);
    } else if (is_round_due(chooser, cost)) {
        chooser->waste = 0;
        try_next(chooser);
    } else {
        begin(chooser, UCP_CHOOSER_RESTING, chooser->best);
    }
}

/* Streaming has emptied the caches of buffers that the pipeline would keep there. */
static bool is_warming_up(const ucp_chooser_t *chooser)
{
    return !chooser->has_settled && chooser->scheme == UCS_SCHEME_PIPELINE &&
           chooser->phase != UCP_CHOOSER_CHECKING && chooser->costs[UCS_SCHEME_STREAMING] > 0;
}

static bool is_hopeless(const ucp_chooser_t *chooser)
{
    return chooser->phase == UCP_CHOOSER_TRYING && !is_warming_up(chooser) &&
           chooser->weight >= LAP / 16 &&
           (cost_so_far(chooser) / chooser->costs[chooser->best] - 1) * (float)chooser->weight >
               HOPELESS * LAP;
}

void ucp_chooser_observe(ucp_chooser_t *chooser, const ucp_sample_t *sample)
{
    uint64_t before_ns = chooser->last_ns;
    uint64_t own_ns = sample->ended_ns - ucs_size_max(sample->began_ns, before_ns);

    chooser->last_ns = sample->ended_ns;
    chooser->is_large = sample->length >= MIN_STREAMED;
    chooser->weight += (uint32_t)ucs_size_clamp(sample->length, MIN_WEIGHT, MAX_WEIGHT);
    if (chooser->phase == UCP_CHOOSER_RESTING) {
        if (chooser->weight >= (LAPS_PER_CHECK - 1) * LAP)
            begin(chooser, UCP_CHOOSER_CHECKING, chooser->best);
        return;
    }
    if (!chooser->has_settled && sample->scheme != chooser->scheme &&
        chooser->strays < MAX_STRAYS) {
        chooser->strays++;
        chooser->weight = 0;
        chooser->start_ns = 0;
        return;
    }

    if (sample->length >= UCP_CHOOSER_HUGE) {
        chooser->weight = LAP;
        end_lap(chooser, (float)(own_ns + 1) / (float)sample->length);
        return;
    }

    if (chooser->start_ns == 0) {
        time_from(chooser, sample->ended_ns);
    } else {
        chooser->bytes += sample->length;
        chooser->busy_ns += own_ns;
        if (sample->ended_ns - before_ns >= chooser->longest_ns) {
            chooser->longest_ns = sample->ended_ns - before_ns;
            chooser->longest_bytes = sample->length;
        }
        if ((chooser->has_settled && chooser->weight >= LAP) || is_hopeless(chooser)) {
            end_lap(chooser, cost_so_far(chooser));
            return;
        }
    }
    if (!chooser->has_settled && chooser->weight >= (is_warming_up(chooser) ? LAP : SETTLING)) {
        chooser->has_settled = true;
        chooser->weight = 0;
        time_from(chooser, sample->ended_ns);
    }
}
