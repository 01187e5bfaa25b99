import ast
from pathlib import Path

import lightning_rl as lrl
import lightning_rl.algorithms

PROMISED = """
Algorithm BC CNN DDPG DQN DecisionTransformer Federated FederatedDataModule GRU LSTM LogVideos MADDPG MAPPO MLP Memory
Network OffPolicyAlgorithm OfflineAlgorithm PPO Policy REINFORCE RolloutDataModule RunError SAC Spaces TD3
TrajectoryDataModule UsageError VDN export_policy load_model load_policy
"""


def test_every_promised_name_is_there():
    for name in [*PROMISED.split(), *lightning_rl.algorithms.__all__]:
        assert name in lrl.__all__ and getattr(lrl, name).__name__ == name


def test_type_checkers_see_the_names_that_are_loaded_lazily():
    imports = [node for node in ast.walk(ast.parse(Path(lrl.__file__).read_text())) if isinstance(node, ast.ImportFrom)]
    assert sorted(alias.name for node in imports if node.col_offset for alias in node.names) == lrl.__all__
