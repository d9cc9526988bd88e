/* nibble quantize */
#include <fnmatch.h>
#include <math.h>

#include "quantize.h"

enum { COPY_BYTES = 4 << 20 };

/* The safetensors package reads headers of up to 100 MB. An entry is its name and at most this. */
enum { SHARD_HEADER_BYTES = 90000000, ENTRY_BYTES = 128 };

typedef struct job {
    const char *path;
    nib_model *model;
    nib_encoding wanted;
    nib_rounding rounding;
    bool scale_search, keeps_config;
    bool *is_ignored; /* for each layer */
    item *items;      /* one per tensor of the source */
    int64_t item_count;
    stored_tensor *stored; /* the items' tensors, in order */
    json_t *ignored;       /* names of the layers that are copied */
    int64_t quantised, source_bytes, written_bytes, done_bytes;
} job;

/* Marks the layers that --ignore matches. A glob that matches none is probably a mistake, but not
 * always: a head that is tied to the embedding has no tensor. */
static void apply_ignore(job *self, const char *globs) {
    char *list = text("%s", globs ? globs : "");
    for (char *rest, *glob = strtok_r(list, ",", &rest); glob; glob = strtok_r(NULL, ",", &rest)) {
        glob += strspn(glob, " ");
        bool matched = false;
        for (int64_t i = 0; i < nib_layer_count(self->model); i++)
            if (!fnmatch(glob, layer_at(self->model, i).name, 0))
                matched = self->is_ignored[i] = true;
        if (!matched)
            note("--ignore has \"%s\", which matches no layer's whole name as `nibble inspect` "
                 "lists it",
                 glob);
    }
    free(list);
}

static bool is_chosen(const job *self, int64_t index) {
    nib_layer_info layer = layer_at(self->model, index);
    return !layer.unsupported && nib_recipe_quantizes(layer.name) && !self->is_ignored[index];
}

/* The weight of a layer that is not quantised. */
static int64_t weight_of(const job *self, const nib_layer_info *layer) {
    char *name = text("%s.weight", layer->name);
    int64_t tensor;
    check(nib_tensor_find(self->model, name, &tensor));
    free(name);
    return tensor;
}

static bool is_fp32(const nib_layer_info *layer) {
    return !layer->unsupported && layer->encoding.format == NIB_F32;
}

/* transformers saves a 16-bit model with the modules that it keeps in FP32 as they are. */
static void ignore_fp32_layers(job *self) {
    int64_t fp32_lead = 0;
    for (int64_t i = 0; i < nib_layer_count(self->model); i++) {
        nib_layer_info layer = layer_at(self->model, i);
        fp32_lead += layer.n * layer.k * (is_fp32(&layer) ? 1 : -1);
    }
    for (int64_t i = 0; fp32_lead < 0 && i < nib_layer_count(self->model); i++) {
        nib_layer_info layer = layer_at(self->model, i);
        if (is_chosen(self, i) && is_fp32(&layer)) {
            note("leaving %s as it is: the model keeps it in FP32", layer.name);
            self->is_ignored[i] = true;
        }
    }
}

static void refuse_quantised(const job *self) {
    for (int64_t i = 0; i < nib_layer_count(self->model); i++) {
        nib_layer_info layer = layer_at(self->model, i);
        if (!strcmp(layer.convention, "gguf"))
            die(EXIT_BAD_INPUT, "%s: quantize takes safetensors models, not GGUF files",
                self->path);
        if (strcmp(layer.convention, "plain") != 0 && strcmp(layer.convention, "conv1d") != 0)
            die(EXIT_BAD_INPUT, "%s: layer %s: %s; quantize takes BF16, F16 and F32 models",
                self->path, layer.name,
                layer.unsupported ? layer.unsupported : "it is already quantised");
    }
}

static int32_t default_group(const job *self) {
    int64_t count = 0, *widths = allocate((size_t)nib_layer_count(self->model), sizeof *widths);
    for (int64_t i = 0; i < nib_layer_count(self->model); i++) {
        if (is_chosen(self, i))
            widths[count++] = layer_at(self->model, i).k;
    }
    int32_t group = nib_recipe_group(widths, count);
    free(widths);
    return group;
}

/* The columns that share a scale, of which a row must have a whole number. */
static int block_of(nib_encoding encoding) {
    nib_matrix row = {sizeof row, encoding, .rows = 1, .cols = 256};
    size_t scales;
    check(nib_matrix_bytes(&row, NULL, &scales));
    return encoding.group ? encoding.group : scales ? (int)(row.cols / scales) : 1;
}

static void choose_layers(job *self) {
    int block = block_of(self->wanted);
    for (int64_t i = 0; i < self->item_count; i++)
        self->items[i] = (item){.tensor = i, .layer = -1};
    for (int64_t i = 0; i < nib_layer_count(self->model); i++) {
        nib_layer_info layer = layer_at(self->model, i);
        bool chosen = is_chosen(self, i);
        if (chosen && layer.k % block != 0) {
            note("leaving %s as it is: K = %" PRId64 " is not a multiple of %d", layer.name,
                 layer.k, block);
            chosen = false;
        }
        if (layer.unsupported)
            note("leaving %s as it is: %s", layer.name, layer.unsupported);
        /* Once the other layers are quantised, only a config can say that this one is [K, N]. */
        if (!chosen && !strcmp(layer.convention, "conv1d") && !self->keeps_config)
            die(EXIT_BAD_INPUT,
                "%s: layer %s would stay transposed, which only a config can record: quantise a "
                "model folder into a folder",
                self->path, layer.name);
        if (!chosen) {
            json_array_append_new(self->ignored, json_string(layer.name));
            continue;
        }
        self->items[weight_of(self, &layer)].layer = i;
        self->quantised++;
    }
    if (!self->quantised)
        die(EXIT_BAD_INPUT,
            "%s has no layer to quantise: that is a two-dimensional tensor NAME.weight, other than "
            "an embedding, output head or router",
            self->path);
    /* A head that is tied to the embedding has no tensor, but is a Linear all the same. */
    int64_t head;
    if (nib_layer_find(self->model, "lm_head", &head) != NIB_OK)
        json_array_append_new(self->ignored, json_string("lm_head"));
}

static void describe_output(job *self) {
    stored_tensor *next = self->stored =
        allocate((size_t)self->item_count * MAX_STORED_PER_LAYER, sizeof *next);
    for (item *entry = self->items; entry < self->items + self->item_count; entry++) {
        nib_tensor tensor = tensor_at(self->model, entry->tensor);
        entry->stored = next;
        if (entry->layer >= 0) {
            nib_layer_info layer = layer_at(self->model, entry->layer);
            compress_describe(self->wanted, &layer, entry);
        } else {
            *next = stored_like(text("%s", tensor.name), &tensor);
            entry->count = 1;
        }
        self->source_bytes += (int64_t)tensor.bytes;
        for (int i = 0; i < entry->count; i++)
            self->written_bytes += next++->bytes;
    }
}

/* The same for all layers that share a tensor scale. */
static char *fused_name(const char *name) {
    const char *family = nib_recipe_fused(name), *dot = strrchr(name, '.');
    return family ? text("%.*s%s", dot ? (int)(dot + 1 - name) : 0, name, family)
                  : text("%s", name);
}

/* Finds bad weights before anything is written, and each layer's largest magnitude. */
static void scan_layers(job *self) {
    json_t *largest = json_object();
    for (int pass = 0; pass < 2; pass++) {
        for (item *entry = self->items; entry < self->items + self->item_count; entry++) {
            if (entry->layer < 0)
                continue;
            char *family = fused_name(layer_at(self->model, entry->layer).name);
            entry->largest = (float)json_real_value(json_object_get(largest, family));
            if (pass == 0) {
                progress(entry->tensor, self->item_count, "checking weights");
                float own = compress_scan(self->model, entry);
                json_object_set_new(largest, family, json_real(fmaxf(own, entry->largest)));
            }
            free(family);
        }
    }
    json_decref(largest);
}

static void copy_tensor(const job *self, const item *entry, int file) {
    nib_tensor tensor = tensor_at(self->model, entry->tensor);
    for (size_t done = 0; done < tensor.bytes; done += COPY_BYTES) {
        size_t left = tensor.bytes - done;
        output_write(file, entry->stored->offset + (int64_t)done, (const char *)tensor.data + done,
                     left < COPY_BYTES ? left : COPY_BYTES);
        check(nib_tensor_evict(self->model, entry->tensor));
    }
}

static void write_shard(job *self, const char *path, const item *first, const item *end) {
    int file =
        safetensors_create(path, first->stored, end[-1].stored + end[-1].count - first->stored);
    nib_quantizer_desc how = {
        .to = self->wanted, .rounding = self->rounding, .scale_search = self->scale_search};
    for (const item *entry = first; entry < end; entry++) {
        nib_tensor tensor = tensor_at(self->model, entry->tensor);
        progress(self->done_bytes, self->source_bytes, tensor.name);
        if (entry->layer < 0)
            copy_tensor(self, entry, file);
        else
            compress_write(how, self->model, entry, file);
        self->done_bytes += (int64_t)tensor.bytes;
    }
    output_close(file);
}

/* A shard ends with the item that takes it to `limit` bytes, or fills its header. */
static const item *shard_end(const job *self, const item *entry, int64_t limit) {
    for (int64_t bytes = 0, header = 0;
         entry < self->items + self->item_count && bytes < limit && header < SHARD_HEADER_BYTES;
         entry++) {
        for (int i = 0; i < entry->count; i++) {
            bytes += entry->stored[i].bytes;
            header += (int64_t)strlen(entry->stored[i].name) + ENTRY_BYTES;
        }
    }
    return entry;
}

static void write_folder(job *self, const char *folder, int64_t shard_bytes) {
    const item *last = self->items + self->item_count;
    int shards = 0, number = 0;
    for (const item *first = self->items; first < last; first = shard_end(self, first, shard_bytes))
        shards++;

    json_t *map = json_object();
    for (const item *entry = self->items; entry < last;) {
        const item *end = shard_end(self, entry, shard_bytes);
        char *name = shards == 1 ? text("model.safetensors")
                                 : text("model-%05d-of-%05d.safetensors", ++number, shards);
        char *path = text("%s/%s", folder, name);
        write_shard(self, path, entry, end);
        for (; entry < end; entry++)
            for (int i = 0; i < entry->count; i++)
                json_object_set_new(map, entry->stored[i].name, json_string(name));
        free(path);
        free(name);
    }
    if (shards > 1)
        write_json(folder, "model.safetensors.index.json",
                   json_pack("{s:{s:I}, s:O}", "metadata", "total_size",
                             (json_int_t)self->written_bytes, "weight_map", map));
    json_decref(map);
    write_config(folder, nib_model_config(self->model), self->wanted, self->ignored);
    copy_sidecars(self->path, folder);
}

/* The reader's own limits and rules decide, so that no second copy of them can drift. */
static void check_readable(const job *self, const char *staged, const char *out) {
    nib_model *written;
    if (nib_model_open(staged, &written) != NIB_OK)
        die(EXIT_BAD_INPUT, "cannot write %s, which could not be read back: %s", out,
            nib_last_error());
    for (int64_t i = 0, index; i < nib_layer_count(self->model); i++) {
        nib_layer_info source = layer_at(self->model, i);
        check(nib_layer_find(written, source.name, &index));
        const char *reason = layer_at(written, index).unsupported;
        if (reason && !source.unsupported)
            die(EXIT_BAD_INPUT, "cannot write %s, whose layer %s could not be read back: %s", out,
                source.name, reason);
    }
    nib_model_close(written);
}

static void free_job(job *self) {
    for (int64_t i = 0; i < self->item_count * MAX_STORED_PER_LAYER; i++)
        free((void *)self->stored[i].name);
    free(self->stored);
    free(self->items);
    free(self->is_ignored);
    json_decref(self->ignored);
    nib_model_close(self->model);
}

void quantize_command(const arguments *args) {
    const char *out = args->operands[1];
    job self = {.path = args->operands[0],
                .wanted.format = format_option(args, OPT_FORMAT, NIB_FORMAT_NONE),
                .rounding = plan_options(args).rounding,
                .scale_search = args->values[OPT_SCALE_SEARCH] != NULL};
    bool one_file = !fnmatch("*.safetensors", out, 0);
    int64_t shard_bytes = number_option(args, OPT_SHARD_MB, 1, 5000) * INT64_C(1000000);
    int group = choice_option(args, OPT_GROUP, -1);
    if (self.wanted.format != NIB_INT4)
        refuse_options(args, OPT(GROUP), "this format");
    if (self.wanted.format != NIB_MXFP4 && self.wanted.format != NIB_MXFP8)
        refuse_options(args, OPT(ROUNDING), "this format");
    if (self.wanted.format == NIB_FP8)
        refuse_options(args, OPT(SCALE_SEARCH), "this format");
    if (one_file)
        refuse_options(args, OPT(SHARD_MB), "a single file");

    self.model = open_model(self.path);
    self.keeps_config = !one_file && nib_model_config(self.model);
    refuse_quantised(&self);
    self.is_ignored = allocate((size_t)nib_layer_count(self.model), sizeof(bool));
    apply_ignore(&self, args->values[OPT_IGNORE]);
    if (nib_model_config(self.model))
        ignore_fp32_layers(&self);
    if (self.wanted.format == NIB_INT4)
        self.wanted.group = group >= 0 ? 32 << group : default_group(&self);
    self.item_count = nib_tensor_count(self.model);
    self.items = allocate((size_t)self.item_count, sizeof *self.items);
    self.ignored = json_array();
    choose_layers(&self);
    describe_output(&self);

    output_protect(out, self.model);
    const char *staged = one_file ? output_begin_file(out) : output_begin_folder(out, false);
    scan_layers(&self);
    if (one_file)
        write_shard(&self, staged, self.items, self.items + self.item_count);
    else
        write_folder(&self, staged, shard_bytes);
    check_readable(&self, staged, out);
    print_line("%s: %" PRId64 " of %" PRId64 " layers in %s, %s from %s", out, self.quantised,
               nib_layer_count(self.model), nib_format_name(self.wanted.format),
               bytes_label(self.written_bytes).text, bytes_label(self.source_bytes).text);
    output_commit();
    free_job(&self);
}
