"""Real shared file systems, for a `nodes.Cluster`. Each has its server on a node of its own."""

import os

from nodes import MOST_NODES
from programs import wait_until

SERVER_NODE = f"n{MOST_NODES}"
SFTP_SERVER = "/usr/lib/openssh/sftp-server"


def _moosefs(server, disk):
    (disk / "chunks").mkdir()
    (disk / "metadata.mfs").write_text("MFSM NEW")
    (disk / "exports").write_text("* / rw,alldirs,admin,maproot=0:0\n")
    (disk / "disks").write_text(f"{disk}/chunks\n")
    both = f"WORKING_USER = root\nWORKING_GROUP = root\nDATA_PATH = {disk}\n"
    (disk / "master").write_text(f"{both}EXPORTS_FILENAME = {disk}/exports\n")
    disks = f"HDD_CONF_FILENAME = {disk}/disks\nHDD_LEAVE_SPACE_DEFAULT = 1MiB\n"
    (disk / "chunkserver").write_text(f"{both}{disks}MASTER_HOST = {SERVER_NODE}\n")
    server.run(f"mfsmaster -c {disk}/master start && mfschunkserver -c {disk}/chunkserver start")
    return f"mfsmount -H {SERVER_NODE} {{at}}"


def _glusterfs(server, disk):
    server.run(
        "mount -t tmpfs tmpfs /var/lib/glusterd && mount -t tmpfs tmpfs /var/log/glusterfs && glusterd"
    )
    wait_until(lambda: "No volumes" in server.run("gluster volume list", status=None))
    volume = "gluster --mode=script volume"
    server.run(f"{volume} create runs {SERVER_NODE}:{disk}/brick force && {volume} start runs")
    return f"glusterfs --log-file=$TMPDIR/gluster --volfile-server={SERVER_NODE} --volfile-id=runs {{at}}"


def _bindfs(server, disk):
    """Its flock is local to a node, as on GPFS."""
    return f"bindfs {disk} {{at}}"


def _sshfs(server, disk, options=""):
    """SFTP through a pipe, which spares an SSH server."""
    pipe = server.folder / "sftp"
    pipe.write_text(f"#!/bin/sh\nexec {SFTP_SERVER}\n")
    pipe.chmod(0o755)
    return f"sshfs -o ssh_command={pipe}{options} {SERVER_NODE}:{disk} {{at}}"


def _rclone(server, disk):
    return (
        f"rclone mount --daemon --config=/dev/null --cache-dir=$TMPDIR --vfs-cache-mode=writes {disk} {{at}}"
    )


def _nfs(server, disk, version):
    """The kernel's own, which only tests/guest has. Version 3 gets locks that are local to a node."""
    server.run("mount -t tmpfs tmpfs /var/lib/nfs && mount -t nfsd nfsd /proc/fs/nfsd")
    server.run("mkdir -p /var/lib/nfs/v4recovery /run/rpcbind && touch /var/lib/nfs/etab && rpcbind")
    server.run(f"exportfs -o rw,no_root_squash,no_subtree_check,fsid=0 '*:{disk}'")
    server.run("rpc.mountd && rpc.nfsd --grace-time=10 4")
    source = f"{disk} -o nolock" if version == "3" else "/"
    return f"mount -t nfs -o vers={version} {SERVER_NODE}:{source} {{at}}"


# The programs that each needs, and what starts its server and returns the command that mounts it.
KINDS = {
    "moosefs": (["mfsmaster", "mfschunkserver", "mfsmount"], _moosefs),
    "glusterfs": (["glusterd", "glusterfs"], _glusterfs),
    "bindfs": (["bindfs"], _bindfs),
    "sshfs": (["sshfs", SFTP_SERVER], _sshfs),
    "sshfs without links": (["sshfs", SFTP_SERVER], lambda *where: _sshfs(*where, ",disable_hardlink")),
    "rclone": (["rclone", "fusermount"], _rclone),
    "nfs 3": (["rpc.nfsd"], lambda *where: _nfs(*where, "3")),
    "nfs 4.2": (["rpc.nfsd"], lambda *where: _nfs(*where, "4.2")),
}


def can_mount(kind):
    return kind.startswith("nfs") or os.path.exists("/dev/fuse")


def serve(cluster, kind):
    """Nodes that are added from now on have it at `cluster.shared`."""
    server = cluster.add_node(MOST_NODES)
    disk = server.folder / "disk"
    disk.mkdir()
    command = KINDS[kind][1](server, disk).format(at=cluster.shared)

    def mount(node):
        node.run(command)
        trial = f"{cluster.shared}/trial-{node.name}"
        works = (
            f"mountpoint -q {cluster.shared} && echo a > {trial} && sync {trial} && rm {trial} && echo works"
        )
        wait_until(lambda: node.run(works, status=None).endswith("works"))

    cluster.mount = mount
