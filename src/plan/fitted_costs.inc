/* The cost model's fitted constants, in microseconds unless they are ratios. bench/fit.py rewrites
 * the values. It fits them together to the H100's timings in bench/timings, so that the first choice
 * is near the fastest. None is a measurement in itself. */

/* Each of these groups is a loop_rates. */
COST(stream_start, 0.99)
COST(stream_tensor, 1.3)
COST(stream_decode, 8.53)
COST(stream_stage, 0.0767)
COST(stream_lone_tensor, 1.36)
COST(stream_lone_decode, 0.913)
COST(stream_warp, 0.00013)
COST(stream_fixed, 0.0318)
COST(stream_clash, 3.17)
COST(wgmma16_start, 1.33)
COST(wgmma16_tensor, 0.884)
COST(wgmma16_decode, 10.7)
COST(wgmma16_stage, 0.033)
COST(wgmma16_lone_tensor, 0.624)
COST(wgmma16_lone_decode, 1.26)
COST(wgmma16_warp, 0.0047)
COST(wgmma16_fixed, 0.0118)
COST(wgmma16_clash, 0.149)
COST(wgmma8_start, 1.36)
COST(wgmma8_tensor, 0.423)
COST(wgmma8_decode, 4.99)
COST(wgmma8_stage, 0.0992)
COST(wgmma8_lone_tensor, 1.2)
COST(wgmma8_lone_decode, 0.626)
COST(wgmma8_warp, 0.00664)
COST(wgmma8_fixed, 0.0342)
COST(wgmma8_clash, 1.86)
COST(wgmma_ss_start, 0.979)
COST(wgmma_ss_tensor, 0.311)
COST(wgmma_ss_decode, 20.9)
COST(wgmma_ss_stage, 0.0451)
COST(wgmma_ss_lone_tensor, 0.545)
COST(wgmma_ss_lone_decode, 0.499)
COST(wgmma_ss_warp, 0.00035)
COST(wgmma_ss_fixed, 0.00162)
COST(wgmma_ss_clash, 0.118)
COST(portable_start, 0.776)
COST(portable_tensor, 1.23)
COST(portable_decode, 10.1)
COST(portable_stage, 0.166)
COST(portable_lone_tensor, 1.55)
COST(portable_lone_decode, 0.482)
COST(portable_warp, 0.00138)
COST(portable_fixed, 0.0409)
COST(portable_clash, 0.00887)

COST(decode_misplaced, 1.54) /* where the bits were placed for another route */
COST(decode_split_scales, 1.54)
COST(decode_late_scales, 1.02)
COST(decode_gguf, 1.32)
COST(decode_gguf_small_scales, 1.58)
COST(decode_gguf_grid, 2.34)
COST(paired_blocks, 0.735) /* the chance that a dependent launch doubles blocks up */
COST(routed_extra_tiles, 0.796)
COST(routed_extra_waves, 0.788)
COST(split_start, 0.209)
COST(split_per_block, 0.0414)
COST(multicast_start, 1.1)
COST(routing_kernel, 0.868)
COST(gather_pass_start, 10.5)
COST(gather_pass_rate, 0.319)   /* bytes copied, for each byte of memory bandwidth */
COST(gather_per_stage, 0.0722)
COST(gather_per_staged_byte, 1.35e-07)
COST(gather_per_byte, 4.63e-06) /* of a row, for a warp to ask for it */
COST(input_pass_start, 1.46)
COST(input_pass_rate, 0.907) /* elements, for each byte of memory bandwidth */
COST(memory_rate, 1.27)      /* over the nominal */
COST(weight_bytes_per_us, 1.08e+05) /* to one multiprocessor */
COST(token_bytes_per_us, 3.66e+05)
COST(per_l2_byte, 1.09e-08) /* that traffic draws power, and so lowers the clock */
COST(load_latency, 0.826)
COST(load_queueing, 1.33)
COST(load_per_byte, 2.53e-06)
COST(unhidden_work, 0.00288)
COST(unhidden_loads, 0.315)
COST(unhidden_refills, 0.00156)
COST(unhidden_lone_work, 0.00283)
COST(dry_ring, 0.0698)
COST(dry_ring_routed, 0.38)
COST(routed_per_byte, 7.4e-06)
COST(start_per_block, 0.466)
COST(start_per_stage, 0.0571)
COST(start_under_caller, 0.517) /* the share of those that a dependent launch leaves */

/* The usual values in a loop_costs. */
COST(per_output, 1.06e-05)
COST(per_gated_output, 1.58e-05)
COST(per_output_row, 0.0069)
COST(next_tile, 0.584)
COST(next_tile_multicast, 0.538)
COST(next_block, 3.32)
COST(stages_held, 0.895)
COST(crowding, 0.371)
COST(drain, 3.33)

COST(stream_per_output, 4.45e-05)
COST(stream_per_partial_sum, 2.35e-05)
COST(stream_issue, 0.0136)
COST(stream_issue_per_column, 0.000132)
COST(stream_next_block, 1.78)
COST(stream_crowding, 0.399)
COST(stream_drain, 2.19)

/* The stream kernel on Q8_1 blocks. The first six add up to its `decode`. */
COST(blocks_plane, 4.61)
COST(blocks_table, 8.74)
COST(blocks_grid, 9.06)
COST(blocks_small_scales, 0.182) /* this and the next two are for groups of 32 */
COST(blocks_pair, 3.32)
COST(blocks_pair_with_minima, 4.07)
COST(blocks_warp, 0.011)
COST(blocks_drain, 1.64)
COST(blocks_imbalance, 0.673)

COST(portable_int8, 0.581) /* of the 16-bit time */
COST(portable_per_load, 4.61e-06) /* for each byte of a stage */
COST(portable_per_tile_token, 0.000105) /* in a stage, for each warp and 64 columns */
COST(portable_per_output, 2.22e-05)
COST(portable_per_partial_sum, 0.000326)
COST(portable_next_block, 1.34)
COST(portable_stages_held, 1.05)
COST(portable_crowding, 0.029)
COST(portable_plain_int4, 0.821) /* of the usual decoding */
COST(portable_half_chunks, 1.08)
COST(portable_carried_stage, 0.138)
COST(portable_carried_lone_decode, 0.172)
COST(portable_carried_stages_held, 1.44)
COST(finish_start, 0.935)
COST(finish_parts, 4.02) /* whose time the epilogue takes */
COST(finish_rate, 0.3) /* sums, for each byte of memory bandwidth */

COST(wgmma_issue, 0.0851)
COST(wgmma_split_per_output, 5.69e-05)
COST(wgmma_split_per_column, 0.00113)
COST(wgmma_split_per_partial_row, 0.00314)
COST(wgmma_lone_store_per_row, 0.000511)
COST(wgmma_token_scales, 1.85)
COST(wgmma_per_token_scale, 8.54e-05)
COST(wgmma_weight_scales, 0.00487)
COST(wgmma_decode_int4, 2.07)
COST(wgmma_tallest_tile, 1.01)
COST(wgmma_flattest_stage, 0.0262)
COST(wgmma_stages_held, 0.81)
COST(wgmma_read_ahead_columns, 3.59)
COST(wgmma_drift, 0.57)
COST(wgmma_two_stages, 1.12)

COST(wgmma_ss_per_token, 0.000737)
COST(wgmma_ss_per_channel, 0.000447)
COST(wgmma_ss_per_shared_channel, 4.76e-05)
COST(wgmma_ss_three_warpgroups, 0.98)
COST(wgmma_ss_few_rows, 1.08)
COST(wgmma_ss_stages_held, 0.138)
COST(wgmma_ss_per_output, 7.79e-06)
COST(wgmma_ss_per_staged_output, 3.12e-05)
COST(wgmma_ss_per_partial_sum, 0.00013)

/* Set by hand, since the kept timings are of even routing. */
COST(uneven_routing, 0.3) /* times the share of a stream tile that is usually filled */

/* gemv, set by hand to where a whole layer gains by it */
COST(gemv_start, 0.1)
COST(gemv_width, 5.7e-08) /* for each slot, times the square of N */
COST(gemv_per_slot, 0.02)
COST(gemv_memory, 0.8) /* times the nominal */
COST(gemv_decode, 12)
COST(gemv_sum_delay, 0.95) /* of the nominal time to read gate_up's weights */
