package testbed

import (
	"context"
	"fmt"
	"strconv"
)

// DSN returns where a driver finds a database of a Postgres or MariaDB set-up, as a
// user who may do anything. The database "" is always there.
func (s *Setup) DSN(database string) string {
	if s.Spec.Kind == MariaDB {
		return fmt.Sprintf("root@tcp(%s)/%s", s.Nodes[0].Addr, database)
	}
	return fmt.Sprintf("postgres://postgres@%s/%s?sslmode=disable", s.Nodes[0].Addr, database)
}

type postgresServer struct{}

// PostgreSQL will not run as root.
const postgresScript = `set -e; bin=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1); as=
	if [ "$(id -u)" = 0 ]; then
		chmod o+x .; chown nobody data; as="setpriv --reuid=nobody --regid=nogroup --clear-groups"
	fi
	if [ ! -e data/PG_VERSION ]; then
		$as "$bin/initdb" -D data --username=postgres --auth=trust --no-locale --encoding=UTF8 --no-sync
		echo "host all all all trust" >data/pg_hba.conf
	fi
	exec $as "$bin/postgres" -D data "$@"`

func (postgresServer) config(*Node) []string { return nil }

func (postgresServer) command(n *Node) []string {
	return append([]string{"sh", "-c", postgresScript, "sh", "-h", n.bind(), "-p", strconv.Itoa(n.ports[0]), "-k", "",
		"--max_connections=300", "--fsync=off", "--jit=off", "--dynamic_shared_memory_type=mmap"}, n.setup.Spec.Args...)
}

// client fails in a container, whose image has only the server.
func (postgresServer) client(n *Node) []string {
	return []string{"psql", "-h", loopback, "-p", strconv.Itoa(n.ports[0]), "-U", "postgres"}
}

// probe reads what pg_ctl does: the file in which the server gives its pid and its state.
func (postgresServer) probe(ctx context.Context, n *Node) (status, error) {
	version, err := n.Exec(ctx, "sh", "-c",
		`grep -qx "$(cat pid)" data/postmaster.pid && grep -q '^ready' data/postmaster.pid && echo "$(cat data/PG_VERSION).x"`)
	return status{version: version}, err
}

type mariaDBServer struct{}

func (mariaDBServer) config(*Node) []string { return nil }

// command needs no system tables, and so starts on an empty folder.
func (mariaDBServer) command(n *Node) []string {
	return append([]string{"sh", "-c", `exec "$0" --no-defaults --user="$(id -un)" --datadir="$PWD/data" --secure-file-priv="$PWD/data" "$@"`,
		n.setup.release.program, "--skip-grant-tables", "--skip-name-resolve", "--socket=socket",
		"--bind-address=" + n.bind(), fmt.Sprint("--port=", n.ports[0]), "--max-connections=300",
		"--character-set-server=utf8mb4", "--innodb-log-file-size=16M", "--innodb-flush-log-at-trx-commit=2"}, n.setup.Spec.Args...)
}

func (mariaDBServer) client(n *Node) []string {
	return []string{"mariadb", "--no-defaults", "--host=" + loopback, fmt.Sprint("--port=", n.ports[0]), "--user=root", "--skip-column-names"}
}

func (mariaDBServer) probe(ctx context.Context, n *Node) (status, error) {
	version, err := n.CLI(ctx, "--execute=SELECT VERSION()")
	return status{version: version}, err
}
