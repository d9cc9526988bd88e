#include "plan/norm_tiling.h"

#include "format/mmq.h"
#include "input/args.h"
#include "input/norm_args.h"

#include <assert.h>

static_assert(MIX_ADD == NIB_MIX_ADD && MIX_POST == NIB_MIX_POST &&
                  MIX_POST_COMBINED == NIB_MIX_POST_COMBINED && MIX_PRE == NIB_MIX_PRE &&
                  MIX_PRE_ELEMENTWISE == NIB_MIX_PRE_ELEMENTWISE &&
                  GATE_SIGMOID == NIB_GATE_SIGMOID && GATE_SILU == NIB_GATE_SILU,
              "kernels and host number the mixings and gates alike");

enum {
    WARP = 32,
    MAX_THREADS = 512,   /* on a multiprocessor too, which leaves each 128 registers */
    MANY_THREADS = 256,  /* in one of several blocks that take turns to load and to quantise */
    MANY_SPAN = 4096,    /* is enough to pay for a block's start */
    ITEM_REGISTERS = 96, /* for loads in flight, coefficients and the item being mixed */
    MOST_AHEAD = 4,
    MOST_SUM_LANES = 8,
    MOST_COEFFICIENTS = 32,
};

static int words_of(nib_format type, int values) {
    return (int)ceil_div((int64_t)values * format_get(type)->bits, 32);
}

/* A row is divided only where no block scale, rotation or padding would be. */
static int segment_of(const nib_norm_desc *desc, const input_config *image) {
    if (!image || input_has_column_order(image))
        return 0;
    bool divides = desc->image_cols % desc->group == 0 && desc->group % FLOAT_SCALE_GROUP == 0 &&
                   !input_may_survey(image) && !(image->mmq && desc->image_cols % MMQ_ROW_COLS);
    return divides ? desc->group : desc->image_cols;
}

static void set_span(const nib_norm_desc *desc, const profile *device, int64_t span,
                     norm_tiling *t) {
    int64_t segments = t->segment ? span / t->segment : 0;
    int64_t words = round_up(span, 32) + span / (t->piece * t->sum_lanes) + span / desc->group +
                    2 * segments + 1;
    t->span = (int)span;
    t->scratch_bytes = round_up(4 * words, 16);
    t->in_shared = t->scratch_bytes <= device->smem_per_block;
}

/* Takes a wider span if every token is whole spans, and it costs no place in shared memory. */
static bool widen(const nib_norm_desc *desc, const profile *device, int64_t span, norm_tiling *t) {
    if (span == t->span)
        return true;
    if (mixed_streams(desc) * desc->width % span)
        return false;
    norm_tiling wider = *t;
    set_span(desc, device, span, &wider);
    if (wider.in_shared)
        *t = wider;
    return wider.in_shared;
}

/* Streams that share x or R are mixed together, as far as registers and the span allow. */
static void share_reads(const nib_norm_desc *desc, const profile *device, bool may_widen,
                        norm_tiling *t) {
    bool combines = desc->mixing == NIB_MIX_POST_COMBINED;
    for (int dests = 4; dests > 1 && t->dests == 1 && mixing_has_x(desc->mixing); dests--) {
        if (desc->streams % dests || (combines && dests * desc->streams > MOST_COEFFICIENTS))
            continue;
        int64_t span = lcm_i64(t->span, (int64_t)dests * desc->width);
        if ((may_widen || span == t->span) && widen(desc, device, span, t))
            t->dests = dests;
    }
}

static bool shares_coefficients(const nib_norm_desc *desc, int dests, int64_t span) {
    return !mixing_has_gates(desc->mixing) || (int64_t)dests * desc->width % span == 0;
}

/* How many items a thread has the registers to request ahead of their turn. */
static int most_ahead(const nib_norm_desc *desc, const norm_tiling *t) {
    bool elementwise = desc->mixing == NIB_MIX_PRE_ELEMENTWISE;
    int sources = mixing_sums_streams(desc->mixing) ? desc->streams : t->dests;
    int others = elementwise ? sources : mixing_has_x(desc->mixing);
    int weights = !desc->weight_count ? 0 : desc->width % desc->weight_count ? t->dests : 1;
    int request = sources * words_of(desc->type, t->piece) +
                  others * words_of(desc->x_type, t->piece) +
                  weights * words_of(desc->weight_type, t->piece);
    int gates = elementwise || !mixing_has_gates(desc->mixing) ? 0 : sources;
    int coefficients = desc->mixing == NIB_MIX_POST_COMBINED ? (sources + 1) * t->dests : gates;
    int held = coefficients * (shares_coefficients(desc, t->dests, t->span) ? 1 : 3) +
               t->dests * words_of(desc->type, t->piece) + t->piece;
    return t->aligned ? (int)min_i64(MOST_AHEAD, max_i64(ITEM_REGISTERS - held, 0) / request) : 0;
}

static void choose_threads(const nib_norm_desc *desc, const profile *device, bool many,
                           norm_tiling *t) {
    int64_t items = t->span / (t->piece * t->dests);
    bool alone =
        t->in_shared && 2 * (t->scratch_bytes + device->smem_reserved) > device->smem_per_sm;
    int64_t most = many && !alone ? MANY_THREADS : MAX_THREADS;
    int ahead = most_ahead(desc, t);
    /* With many tokens a thread takes all that it can request at once, and with few as little as
     * it can. */
    int64_t turns = max_i64(ceil_div(items, most), many ? ahead : 1);
    t->threads = (int)round_up(ceil_div(items, turns), WARP);
    t->ahead = (int)min_i64(ahead, ceil_div(items, t->threads));
    t->blocks_per_sm = MAX_THREADS / (int)max_i64(t->threads, MANY_THREADS);
}

norm_tiling norm_tiling_of(const nib_norm_desc *desc, const input_config *image,
                           const profile *device, norm_variant variant) {
    int64_t unit = gcd_i64(desc->width, desc->group);
    bool sums_many = mixing_sums_streams(desc->mixing) && desc->streams > 8;
    norm_tiling t = {
        .piece = (int)gcd_i64(unit, desc->type == NIB_F32 || sums_many ? 4 : 8),
        .dests = 1,
        .aligned = variant != NORM_STRIDED,
        .segment = variant != NORM_STRIDED ? segment_of(desc, image) : 0,
    };
    t.sum_lanes = (int)gcd_i64(unit / t.piece, MOST_SUM_LANES);
    set_span(desc, device, lcm_i64(desc->group, t.segment ? t.segment : 1), &t);
    if (t.aligned)
        share_reads(desc, device, variant == NORM_MANY, &t);
    for (int times = MANY_SPAN / t.span; variant == NORM_MANY && times > 1; times--) {
        int64_t span = (int64_t)times * t.span;
        if (shares_coefficients(desc, t.dests, span) && widen(desc, device, span, &t))
            break;
    }
    choose_threads(desc, device, variant == NORM_MANY, &t);
    return t;
}

void norm_kernel_spec(const norm_problem *problem, const input_config *image, const norm_tiling *t,
                      kernel_spec *spec) {
    const nib_norm_desc *desc = &problem->desc;
    input_config none = {desc->target, {NIB_BF16}, .from_float = true};
    input_kernel_spec(t->segment ? image : &none, spec);
    spec->source = "input/norm.cu";
    spec->entry = "nib_norm";
    kernel_define(spec, "MIXING", (int)desc->mixing);
    kernel_define(spec, "GATE", (int)desc->gate);
    kernel_define(spec, "TYPE", (int)desc->type);
    kernel_define(spec, "X_TYPE", (int)desc->x_type);
    kernel_define(spec, "WEIGHT_TYPE", (int)desc->weight_type);
    kernel_define(spec, "STREAMS", desc->streams);
    kernel_define(spec, "WIDTH", desc->width);
    kernel_define(spec, "GROUP", desc->group);
    kernel_define(spec, "WEIGHTS", desc->weight_count);
    kernel_define(spec, "COLS", t->segment ? desc->image_cols : 0);
    kernel_define(spec, "SCALED", problem->scale.scale != 1 || problem->scale.bias != 0);
    kernel_define(spec, "SPAN", t->span);
    kernel_define(spec, "PIECE", t->piece);
    kernel_define(spec, "ALIGNED", t->aligned);
    kernel_define(spec, "SUM_LANES", t->sum_lanes);
    kernel_define(spec, "DESTS", t->dests);
    kernel_define(spec, "AHEAD", t->ahead);
    kernel_define(spec, "THREADS", t->threads);
    kernel_define(spec, "BLOCKS_PER_SM", t->blocks_per_sm);
    kernel_define(spec, "SEGMENT", t->segment);
    kernel_define(spec, "SCRATCH_WORDS", (int)(t->scratch_bytes / 4));
    kernel_define(spec, "IN_SHARED", t->in_shared);
}
