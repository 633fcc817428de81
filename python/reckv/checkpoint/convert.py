"""From a checkpoint and its gin file to config.json and model.safetensors."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from reckv import _dtypes
from reckv.checkpoint import benchmark_data, inputs, model_folder, network
from reckv.checkpoint.features import DATA_SETS, Features
from reckv.checkpoint.gin_file import GinFile
from reckv.checkpoint.safetensors_file import Streamed
from reckv.checkpoint.state import RankState
from reckv.errors import InvalidArgumentError


def _refuse_other_models(gin: GinFile) -> None:
    if gin.configures("RankingArgs") or gin.configures("RetrievalArgs"):
        return
    if "DatasetArgs.num_hierarchies" in gin or "DatasetArgs.codebook_sizes" in gin:
        kind = "a semantic-ID model, not an HSTU, and cannot be imported"
    else:
        kind = "another kind of model, since it sets neither RankingArgs nor RetrievalArgs"
    raise InvalidArgumentError(
        f"{gin.path} describes {kind}; give the gin file and checkpoint of an HSTU model "
        "of recsys-examples"
    )


def _features(gin: GinFile, flags: Namespace) -> Features:
    data_set = gin.text("DatasetArgs.dataset_name", "")
    features = DATA_SETS.get(data_set, Features())
    if generated := benchmark_data.is_used(gin):
        features = benchmark_data.features(gin)
        if flags.context_tables is None:
            benchmark_data.check_context_is_fixed(gin)
    rows = {**features.rows, **dict(flags.table_rows)}
    if rows.get(features.action_table or "") != len(features.action_values):
        features = replace(features, action_values=())
    features = replace(features, rows=rows, item_table=flags.item_table or features.item_table)
    if flags.action_table is not None:
        features = replace(features, action_table=flags.action_table or None, action_values=())
    if flags.context_tables is not None:
        features = replace(features, context_tables=flags.context_tables)
    # Leaving out a kind of token gives other scores and no error, so nothing is assumed.
    named = None not in (flags.item_table, flags.action_table, flags.context_tables)
    if data_set not in DATA_SETS and not generated and not named:
        raise InvalidArgumentError(
            f"{gin.path}: DatasetArgs.dataset_name is {data_set!r}, not one of "
            f"{', '.join(DATA_SETS)}; give --item-table, --action-table and --context-tables"
        )
    return features


def _refuse_inexact(gin: GinFile, state: RankState, features: Features, flags: Namespace) -> None:
    if not gin.switch("NetworkArgs.is_causal", True):
        raise InvalidArgumentError(
            f"{gin.path}: NetworkArgs.is_causal is False: with non-causal attention, later events "
            "change earlier K and V, so no cache can be exact; train with True"
        )
    if (group := gin.whole("NetworkArgs.target_group_size", 1)) != 1:
        raise InvalidArgumentError(
            f"{gin.path}: NetworkArgs.target_group_size is {group}, so candidates see one another; "
            "train with 1"
        )
    if inputs.TIMESTAMPS in state:
        raise InvalidArgumentError(
            f"{state.path} has {inputs.TIMESTAMPS}: time encoding makes K and V depend on the time "
            "of the request, so no cache can be exact; train without it"
        )
    causal = gin.switch("NetworkArgs.disable_contextual_mask", False) or flags.causal_context
    # What a context token saw changes only its output, which nothing but a later layer reads.
    if features.context_tables and not causal and gin.whole("NetworkArgs.num_layers") > 1:
        raise InvalidArgumentError(
            f"{gin.path}: NetworkArgs.disable_contextual_mask is not True, so context tokens "
            "attended to the history, which no cache can reproduce; train with True, or pass "
            "--causal-context to accept other scores, as NVIDIA's inference does"
        )


def _config(gin: GinFile, features: Features, flags: Namespace) -> dict[str, Any]:
    def longest_in_training() -> int:
        if benchmark_data.is_used(gin):
            return benchmark_data.longest_sequence(gin)
        events = gin.whole("DatasetArgs.max_history_seqlen")
        events += gin.whole("DatasetArgs.max_num_candidates", 0, least=0)
        return events * len(features.event_tables) + len(features.context_tables)

    dtypes = {dtype.torch_name: dtype.name for dtype in _dtypes.DTYPES}
    scaling = flags.scaling_seqlen or gin.whole("NetworkArgs.scaling_seqlen", -1, least=-1)
    config = {
        "format": "reckv-hstu-1",
        "dtype": dtypes[gin.word("NetworkArgs.dtype_str", "bfloat16", list(dtypes))],
        "hidden_size": gin.whole("NetworkArgs.hidden_size"),
        "num_layers": gin.whole("NetworkArgs.num_layers"),
        "num_heads": gin.whole("NetworkArgs.num_attention_heads"),
        "head_dim": gin.whole("NetworkArgs.kv_channels"),
        "layernorm_epsilon": gin.positive("NetworkArgs.norm_epsilon", 1e-5),
        "residual": True,
        "scaling_seqlen": longest_in_training() if scaling == -1 else scaling,
        "max_seq_len": flags.max_seq_len or longest_in_training(),
        "item_table": features.item_table,
        "action_table": features.action_table,
        "context_tables": features.context_tables,
    }
    if gin.configures("RankingArgs"):
        config["head_sizes"] = gin.widths("RankingArgs.prediction_head_arch")
        config["head_activation"] = gin.word(
            "RankingArgs.prediction_head_act_type", "relu", ("relu", "gelu")
        )
    else:
        config |= {"format": "reckv-hstu-2", "kind": "retrieval", "normalize_state": True}
    if features.action_values:
        config["action_values"] = features.action_values
    return config


def convert(flags: Namespace) -> dict[str, Any]:
    """Gives the configuration that it wrote."""
    model_folder.check_is_new(flags.output)
    gin = GinFile(flags.gin)
    _refuse_other_models(gin)
    features = _features(gin, flags)
    config = _config(gin, features, flags)
    hidden, heads = config["hidden_size"], config["num_heads"]

    ranks = [RankState(flags.checkpoint, 0)]
    retrieves = "head_sizes" not in config
    network.check_kind(ranks[0], retrieves)
    _refuse_inexact(gin, ranks[0], features, flags)
    if not network.is_fused(ranks[0]):
        parallel = gin.whole("TensorModelParallelArgs.tensor_model_parallel_size", 1)
        if heads % parallel != 0:
            raise InvalidArgumentError(
                f"{gin.path}: {heads} heads do not divide among {parallel} tensor-parallel ranks; "
                "give the gin file that the model was trained with"
            )
        ranks += [RankState(flags.checkpoint, rank) for rank in range(1, parallel)]

    dense = network.layers(ranks, config["num_layers"], hidden, heads, config["head_dim"])
    if not retrieves:
        head_bias = gin.switch("RankingArgs.prediction_head_bias", True)
        dense |= network.head(ranks[0], hidden, config["head_sizes"], head_bias)
    tensors = {name: Streamed.whole(tensor) for name, tensor in dense.items()}
    tensors |= inputs.embeddings(flags.checkpoint, ranks[0], features, hidden, retrieves)
    ranks[0].check_all_taken()
    if "positions.weight" in tensors:
        config["position_buckets"] = tensors["positions.weight"].shape[0]
    model_folder.publish(flags.output, config, tensors, "the imported ")
    return config
