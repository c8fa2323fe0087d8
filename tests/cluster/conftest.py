import file_systems
import pytest
from nodes import Cluster, why_impossible


@pytest.fixture
def make_cluster(tmp_path):
    """Skips the test unless a cluster with this file system and these programs can run here."""
    made = []

    def make(file_system=None, programs=()):
        if why := why_impossible(*programs, *(file_systems.KINDS[file_system][0] if file_system else ())):
            pytest.skip(why)
        if file_system and not file_systems.can_mount(file_system):
            pytest.skip("this machine has no /dev/fuse")
        made.append(Cluster(tmp_path / "cluster"))
        if file_system:
            file_systems.serve(made[-1], file_system)
        return made[-1]

    yield make
    for cluster in made:
        print(cluster.logs())  # shown after a failure
        cluster.close()
