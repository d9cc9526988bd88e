/* nibble bundle: the kernels of a model's quantised layers, fused and split as engines run them. */
#include <fnmatch.h>

#include "output.h"

/* A dense layer, or a layer of experts if it has a `gate_up`. */
typedef struct problem {
    nib_weights_desc gate_up, last;
} problem;

typedef struct bundle {
    const nib_model *model;
    nib_target target;
    nib_options options;
    nib_encoding chosen_acts;
    int32_t ranks;
    problem *problems; /* no two alike */
    int64_t count;
} bundle;

/* With 16-bit activations and with quantised ones, each split in two ways. */
enum { PROBLEMS_OF_A_LAYER = 4, SMALLEST_BLOCK = 32 };

static bool is_quantised(const nib_layer_info *layer) {
    return strcmp(layer->convention, "plain") != 0 && layer->encoding.format != NIB_F32 &&
           layer->encoding.format != NIB_BF16 && layer->encoding.format != NIB_F16;
}

/* A cut inside a scale block makes the blocks smaller. */
static int32_t block_for(int32_t block, int64_t cut, int32_t at_least) {
    while (block >= SMALLEST_BLOCK && cut % block)
        block /= 2;
    return block < SMALLEST_BLOCK && block > 1 ? at_least : block;
}

static nib_weights_desc describe(const bundle *b, const nib_layer_info *layer) {
    return (nib_weights_desc){sizeof(nib_weights_desc), b->target, layer->encoding, {0},
                              layer->experts,           layer->n,  layer->k,        layer->halves};
}

static void add_with_acts(bundle *b, problem p, nib_encoding acts) {
    p.gate_up.acts = p.last.acts = acts;
    for (int64_t i = 0; i < b->count; i++)
        if (!memcmp(&b->problems[i], &p, sizeof p))
            return;
    b->problems[b->count++] = p;
}

/* An engine keeps to 16-bit activations where a GPU gains nothing from the checkpoint's. */
static void add(bundle *b, problem p, nib_encoding stated) {
    add_with_acts(b, p, (nib_encoding){b->options.out_type == NIB_F16 ? NIB_F16 : NIB_BF16});
    size_t bytes;
    p.last.acts = b->chosen_acts.format ? b->chosen_acts : stated;
    if (b->chosen_acts.format || nib_packed_size(&p.last, &bytes) == NIB_OK)
        add_with_acts(b, p, p.last.acts);
}

/* Each rank has the rows of all of a family, or some columns of a layer that ends a block. */
static void add_dense(bundle *b, const nib_layer_info *layer) {
    problem p = {.last = describe(b, layer)};
    nib_encoding *weights = &p.last.weights;
    const char *dot = strrchr(layer->name, '.'), *word = dot ? dot + 1 : layer->name;
    if (!fnmatch("@(o_proj|out_proj|down_proj|w2|wo|fc2|dense|dense_4h_to_h)", word,
                 FNM_EXTMATCH)) {
        p.last.k = ceil_div(layer->k, b->ranks);
        if (b->ranks > 1)
            weights->group = block_for(weights->group, p.last.k, SMALLEST_BLOCK);
        add(b, p, layer->acts);
        return;
    }
    const char *fused = nib_recipe_fused(layer->name);
    char *family = text("%s", fused ? fused : word), *rest = family;
    p.last.n = 0;
    for (const char *sibling; (sibling = strsep(&rest, " "));) {
        char *name = text("%.*s%s", (int)(word - layer->name), layer->name, sibling);
        int64_t index;
        if (nib_layer_find(b->model, name, &index) == NIB_OK) {
            int64_t rows = ceil_div(layer_at(b->model, index).n, b->ranks);
            if (rest || b->ranks > 1)
                weights->group_rows = block_for(weights->group_rows, rows, 1);
            p.last.n += rows;
        }
        free(name);
    }
    free(family);
    add(b, p, layer->acts);
}

/* Each rank has some of the experts, or whole blocks of every one. */
static void add_experts(bundle *b, const char *block) {
    nib_experts_info found = {.size = sizeof found};
    check(nib_experts_find(b->model, block, &found));
    nib_layer_info gate_up = layer_at(b->model, found.gate_up),
                   down = layer_at(b->model, found.down);
    problem whole = {describe(b, &gate_up), describe(b, &down)}, some = whole, cut = whole;
    some.gate_up.experts = some.last.experts = (int32_t)ceil_div(down.experts, b->ranks);
    add(b, some, down.acts);
    if (b->ranks == 1 || down.encoding.flags & NIB_HAS_COLUMN_ORDER)
        return;
    int64_t unit = down.encoding.group ? down.encoding.group : SMALLEST_BLOCK;
    while (unit > SMALLEST_BLOCK && down.k < unit * b->ranks)
        unit /= 2;
    cut.last.k = ceil_div(ceil_div(down.k, unit), b->ranks) * unit;
    cut.gate_up.n = 2 * cut.last.k;
    cut.last.weights.group = block_for(down.encoding.group, unit, SMALLEST_BLOCK);
    cut.gate_up.weights.group_rows = block_for(gate_up.encoding.group_rows, unit, 1);
    add(b, cut, down.acts);
}

static void list_problems(bundle *b) {
    int64_t count = nib_layer_count(b->model);
    b->problems = allocate((size_t)count * PROBLEMS_OF_A_LAYER + 1, sizeof(problem));
    for (int64_t i = 0; i < count; i++) {
        nib_layer_info layer = layer_at(b->model, i);
        if (!is_quantised(&layer))
            continue;
        if (layer.unsupported)
            die(EXIT_BAD_INPUT, "layer %s: %s", layer.name, layer.unsupported);
        const char *end = strstr(layer.name, ".experts.");
        end = end || layer.experts == 1 ? end : strrchr(layer.name, '.');
        if (!end) {
            add_dense(b, &layer);
            continue;
        }
        char *block = text("%.*s", (int)(end - layer.name), layer.name);
        add_experts(b, block);
        free(block);
    }
}

/* Only GPT-OSS interleaves its halves. */
static nib_activation activation_of(const bundle *b, const problem *p) {
    if (b->options.activation)
        return b->options.activation;
    return p->gate_up.halves == NIB_HALVES_INTERLEAVED ? NIB_ACT_SWIGLU_CLAMPED : NIB_ACT_SWIGLU;
}

static void compile(const bundle *b, const problem *p, int64_t m, const char *folder) {
    nib_options options = b->options;
    options.activation = p->gate_up.size ? activation_of(b, p) : NIB_ACT_NONE;
    nib_moe_desc routing = {sizeof routing, .top_k = 1}; /* no kernel depends on it */
    check(p->gate_up.size ? nib_moe_compile(&p->gate_up, &p->last, &routing, &options, m, folder)
                          : nib_compile(&p->last, &options, m, folder, NULL));
}

void bundle_command(const arguments *args) {
    bundle b = {.target = target_option(args),
                .options = plan_options(args),
                .chosen_acts = acts_option(args, NIB_FORMAT_NONE),
                .ranks = number_option(args, OPT_RANKS, 1, 1)};
    static const nib_activation gated[] = {NIB_ACT_NONE, NIB_ACT_SWIGLU, NIB_ACT_GEGLU,
                                           NIB_ACT_GEGLU_TANH};
    b.options.activation = gated[1 + choice_option(args, OPT_ACTIVATION, -1)];
    int32_t m = number_option(args, OPT_M, 0, -1);
    nib_model *model = open_model(args->operands[0]);
    b.model = model;
    list_problems(&b);
    if (!b.count)
        die(EXIT_BAD_INPUT, "%s has no quantised layer", args->operands[0]);
    const char *folder = output_begin_folder(args->values[OPT_OUTPUT], true);
    for (int64_t i = 0; i < b.count; i++) {
        progress(i, b.count, "compiling");
        compile(&b, &b.problems[i], m, folder);
    }
    print_line("%s: the kernels of %" PRId64 " kinds of layer for %s", args->values[OPT_OUTPUT],
               b.count, nib_target_name(b.target));
    output_commit();
    free(b.problems);
    nib_model_close(model);
}
