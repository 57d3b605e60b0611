package testbed

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
)

// A release is a version of a server, and where to find it.
type release struct {
	name    string
	suite   string // the Debian release whose image has it
	program string
	reports string // how the version that the server reports must begin
}

const (
	currentEtcd = "etcd-current"
	redis32     = "redis-server-32bit"
)

// The first of each is the default.
var releases = map[Kind][]release{
	Redis: {
		{"7.0", "bookworm", "redis-server", "7.0."},
		{"7.0-32bit", "bookworm", redis32, "7.0."},
		{"8.0", "trixie", "redis-server", "8.0."},
		{"valkey-8.1", "trixie", "valkey-server", "valkey-8.1."},
	},
	Etcd: {
		{"current", "bookworm", currentEtcd, "3."},
		{"3.4", "bookworm", "etcd", "3.4."},
		{"3.5", "trixie", "etcd", "3.5."},
	},
	ZooKeeper: {
		{"3.8", "bookworm", "java", "3.8."},
		{"3.9", "trixie", "java", "3.9."},
	},
	Postgres: {{"15", "bookworm", "pg_createcluster", "15."}}, // only a sign of the package: the server is on no PATH
	MariaDB:  {{"10.11", "bookworm", "/usr/sbin/mariadbd", "10.11."}},
}

func findRelease(kind Kind, name string) (release, error) {
	if releases[kind] == nil {
		kind = Redis
	}
	known := releases[kind]
	name = cmp.Or(name, os.Getenv("DLOCK_TESTBED_"+strings.ToUpper(string(kind))))
	if name = strings.ToLower(strings.TrimSpace(name)); name == "" {
		r := known[0]
		r.reports = "" // local servers may be whatever is installed
		return r, nil
	}
	var names []string
	for _, r := range known {
		names = append(names, r.name)
	}
	if i := slices.Index(names, name); i >= 0 {
		return known[i], nil
	}
	return release{}, fmt.Errorf("unknown %s version %q: choose from %s", kind, name, strings.Join(names, ", "))
}
