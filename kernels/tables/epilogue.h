/* The activation table, and all that turns a sum into an element of Y:
 *
 *     Y[m,n] = round(row_weights[m] * act(sum * outer scales + bias[n]) + residual[m,n])
 */
#ifndef NIB_TABLES_EPILOGUE_H
#define NIB_TABLES_EPILOGUE_H

#include "tables/table.h"

/* An activation is x * curve(alpha * x). A gated one clamps its arguments, and is
 *
 *     g * curve(alpha * g) * (u + up_offset),  with g = min(gate, limit), u = clamp(up, +-limit)
 *
 * NaN passes through every step. */
typedef enum curve_kind {
    CURVE_ONE,
    CURVE_SIGMOID,
    CURVE_NORMAL,      /* the normal distribution's, (1 + erf(x / sqrt(2))) / 2 */
    CURVE_NORMAL_TANH, /* its approximation, (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2 */
    CURVE_RELU,
} curve_kind;

typedef struct activation_info {
    const char *name;
    curve_kind curve;
    int gated;
    float alpha, limit; /* unless the caller gives others; a limit of 0 is none */
    float up_offset;
} activation_info;

/* In the order of nib_activation. */
/* clang-format off */
TABLE activation_info ACTIVATIONS[] = {
    /* name            curve              gated alpha   limit up_offset */
    {"none",           CURVE_ONE,         0,    1,      0,    0},
    {"silu",           CURVE_SIGMOID,     0,    1,      0,    0},
    {"gelu",           CURVE_NORMAL,      0,    1,      0,    0},
    {"relu2",          CURVE_RELU,        0,    1,      0,    0},
    {"swiglu",         CURVE_SIGMOID,     1,    1,      0,    0},
    {"swiglu_clamped", CURVE_SIGMOID,     1,    1.702F, 7,    1},
    {"geglu",          CURVE_NORMAL,      1,    1,      0,    0},
    {"geglu_tanh",     CURVE_NORMAL_TANH, 1,    1,      0,    0},
    {"gelu_tanh",      CURVE_NORMAL_TANH, 0,    1,      0,    0},
};
/* clang-format on */

/* A row of that table, with the constants in force. With no limit, `limit` is infinite. */
typedef struct activation_params {
    int kind;
    float alpha, limit;
} activation_params;

/* Strides are bytes between rows. */
typedef struct epilogue_params {
    unsigned char *y;
    long long y_stride;
    const void *bias;         /* optional [experts, N] */
    const float *row_weights; /* optional */
    int bias_type;
    activation_params activation;
    const unsigned char *residual; /* optional, of Y's type; it may be Y */
    long long residual_stride;
} epilogue_params;

#endif
