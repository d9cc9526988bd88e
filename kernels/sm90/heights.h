/* An expert's last tile is seldom full. So a grouped wgmma kernel has its main loop in HEIGHTS
 * versions, and takes the least that holds a tile's rows. The planner includes this too. */
#ifndef NIB_KERNEL_SM90_HEIGHTS_H
#define NIB_KERNEL_SM90_HEIGHTS_H

enum { MAX_HEIGHTS = 4 };

#define HEIGHT_STEP(block_m) ((block_m) < 192 ? 16 : 32)

/* The most useful first: all the rows, two steps fewer, half of them, and one step fewer. */
#define LOOP_HEIGHT(block_m, i)                                                                    \
    ((i) == 0   ? (block_m)                                                                        \
     : (i) == 2 ? (block_m) / 32 * 16                                                              \
                : (block_m) - ((i) == 1 ? 2 : 1) * HEIGHT_STEP(block_m))

#endif
