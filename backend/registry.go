package backend

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
)

// Driver opens one kind of backend from a URL.
type Driver struct {
	// Port is the default port. A driver without one is not on a network: its
	// URL needs no host, and takes no credentials or TLS.
	Port string
	// Params lists the driver's own URL parameters, in lower case.
	Params []string
	// Open connects, and returns only once the store has answered and accepted
	// the credentials. The context bounds the call, not the backend's life.
	// Errors that are not [Permanent] are reported as an outage. A lazy client
	// first calls it with a context that has ended, to have the URL checked.
	Open func(ctx context.Context, u *URL) (Backend, error)
}

var registry = struct {
	sync.RWMutex
	drivers map[string]Driver
}{drivers: map[string]Driver{}}

// Register makes a driver available under a URL scheme. Call it from an init
// function. It panics if the scheme is taken.
func Register(scheme string, d Driver) {
	scheme = strings.ToLower(scheme)
	registry.Lock()
	defer registry.Unlock()
	if _, taken := registry.drivers[scheme]; taken {
		panic("dlock: scheme " + scheme + " is registered twice")
	}
	registry.drivers[scheme] = d
}

// packageOf names the import that a forgotten scheme needs.
var packageOf = map[string]string{
	"mem":   "memory",
	"redis": "redis", "rediss": "redis", "redis+sentinel": "redis", "redis+cluster": "redis",
	"redlock":   "redlock",
	"etcd":      "etcd",
	"zookeeper": "zookeeper", "zk": "zookeeper",
}

// meant has advice for the schemes that other tools use for dlock's backends.
var meant = map[string]string{
	"http": "etcd://", "https": "etcd:// with ?tls=true", "etcds": "etcd:// with ?tls=true", "etcd3": "etcd://",
	"memory":   "mem://",
	"sentinel": "redis+sentinel://", "redis-sentinel": "redis+sentinel://",
	"redis-cluster": "redis+cluster://",
}

func lookup(scheme string) (Driver, error) {
	registry.RLock()
	defer registry.RUnlock()
	if d, ok := registry.drivers[scheme]; ok {
		return d, nil
	}
	const base = "github.com/dlock/dlock/backend/"
	known := strings.Join(slices.Sorted(maps.Keys(registry.drivers)), ", ")
	if pkg, ok := packageOf[scheme]; ok {
		return Driver{}, fmt.Errorf("scheme %q needs import _ %q (known schemes: %s)", scheme, base+pkg, known)
	}
	if advice, ok := meant[scheme]; ok {
		return Driver{}, fmt.Errorf("unknown scheme %q; you may mean %s (known schemes: %s)", scheme, advice, known)
	}
	return Driver{}, fmt.Errorf("unknown scheme %q (known schemes: %s; import _ %q brings all of dlock's)", scheme, known, base+"all")
}
