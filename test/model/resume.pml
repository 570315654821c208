/*
 * The resume protocol of src/ucp/conn/multilink.h and failover.c.
 *
 * Two ends send each other numbered messages. A link may be reset at any moment: each end then gets
 * some first part of what was on its way, and later the failure. Either end may dial, both at once
 * too. In every final state all messages have been handed on, once and in order, and both ends send
 * by the same link, which works.
 *
 * OMIT leaves one rule out: 1, sending again after a change of link; 2, dropping duplicates; 3, the
 * opener's winning a tie of epochs; 4, SEEK.
 */
#ifndef OMIT
#define OMIT 0
#endif
#ifndef RESETS
#define RESETS 2
#endif
#define LINKS 5
#define OPENER 0
#define NONE 255

mtype = { DATA, SEEK, ACK, USE };

/* Indexed by FLOW(end, link): what is on its way to that end, and what that end knows. */
#define FLOW(end, link) ((end) * LINKS + (link))
chan wire[2 * LINKS] = [8] of { mtype, byte };
byte next_in[2 * LINKS];
byte next_out[2 * LINKS];
bool is_known[2 * LINKS];
bool has_failed[2 * LINKS];

bool is_reset[LINKS];
byte links = 1;
byte resets;

byte total[2];
byte handed[2]; /* what the application has got */
byte received[2];
byte acked[2];
byte cursor[2]; /* the next position to send, for the first time or again */
byte epoch[2];
byte primary[2];

inline say(type, word)
{
    if
    :: is_reset[primary[me]] -> skip
    :: else -> wire[FLOW(1 - me, primary[me])] ! type, word
    fi
}

inline switch_to(link)
{
    primary[me] = link;
    if
    :: OMIT != 1 -> cursor[me] = acked[me]
    :: else -> skip
    fi
}

inline take_over(link)
{
    switch_to(link);
    epoch[me]++;
    say(USE, epoch[me]);
    say(ACK, received[me])
}

/* After a rewind a link carries no gap, so no message here comes ahead of its turn. */
inline handle(link)
{
    is_known[FLOW(me, link)] = true;
    if
    :: type == SEEK -> next_in[FLOW(me, link)] = word
    :: type == ACK -> acked[me] = (word > acked[me] -> word : acked[me])
    :: type == USE ->
        if
        :: word > epoch[me] || (word == epoch[me] && (me != OPENER || OMIT == 3)) ->
            epoch[me] = word;
            if
            :: primary[me] != link -> switch_to(link); say(ACK, received[me])
            :: else -> skip
            fi
        :: else -> skip
        fi
    :: type == DATA ->
        assert(next_in[FLOW(me, link)] <= received[me]);
        if
        :: next_in[FLOW(me, link)] == received[me] || OMIT == 2 ->
            assert(word == handed[me]);
            handed[me]++;
            received[me]++
        :: else -> skip
        fi;
        next_in[FLOW(me, link)]++
    fi;
    type = 0;
    word = 0
}

#define CAN_FAIL(link)                                                                   \
    (link < links && is_reset[link] && is_known[FLOW(me, link)] &&                       \
     !has_failed[FLOW(me, link)] && len(wire[FLOW(me, link)]) == 0)
#define IS_TROUBLED has_failed[FLOW(me, primary[me])]
#define CAN_TAKE(link) \
    (link < links && IS_TROUBLED && is_known[FLOW(me, link)] && !has_failed[FLOW(me, link)])

#define ON_LINK(link)                                                                    \
    :: d_step { link < links && len(wire[FLOW(me, link)]) > 0 ->                         \
                wire[FLOW(me, link)] ? type, word; handle(link) }                        \
    :: d_step { CAN_FAIL(link) -> has_failed[FLOW(me, link)] = true }                    \
    :: d_step { CAN_TAKE(link) -> take_over(link) }                                      \
    :: d_step { link < links && is_reset[link] && len(wire[FLOW(me, link)]) > 0 ->       \
                do                                                                       \
                :: len(wire[FLOW(me, link)]) > 0 -> wire[FLOW(me, link)] ? _, _          \
                :: else -> break                                                         \
                od; skip }

#define HAS_SPARE (CAN_TAKE(0) || CAN_TAKE(1) || CAN_TAKE(2) || CAN_TAKE(3) || CAN_TAKE(4))

proctype end_of_connection(byte me)
{
    mtype type;
    byte word;

end:
    do
    :: d_step { cursor[me] < total[me] && !IS_TROUBLED ->
        if
        :: next_out[FLOW(me, primary[me])] != cursor[me] && OMIT != 4 -> say(SEEK, cursor[me])
        :: else -> skip
        fi;
        say(DATA, cursor[me]);
        cursor[me]++;
        next_out[FLOW(me, primary[me])] = cursor[me] }
    :: d_step { IS_TROUBLED && !HAS_SPARE ->
        assert(links < LINKS);
        is_known[FLOW(me, links)] = true;
        links++;
        take_over(links - 1) }
    ON_LINK(0)
    ON_LINK(1)
    ON_LINK(2)
    ON_LINK(3)
    ON_LINK(4)
    od
}

init
{
    byte link;

    atomic {
        total[0] = 2;
        total[1] = 1;
        is_known[FLOW(0, 0)] = true;
        is_known[FLOW(1, 0)] = true;
        run end_of_connection(0);
        run end_of_connection(1)
    }
    do
    :: atomic { resets < RESETS ->
        select (link : 0 .. links - 1);
        is_reset[link] = true;
        link = 0;
        resets++ }
    :: timeout -> break
    od;
    assert(handed[0] == total[1] && handed[1] == total[0]);
    assert(primary[0] == primary[1] && !is_reset[primary[0]])
}
