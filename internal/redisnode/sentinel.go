package redisnode

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// sentinelPoll is how often a sentinel is asked, in case its message is lost or
// the user may not subscribe.
const sentinelPoll = time.Second

var errNoSuchMaster = backend.Permanent(errors.New("the sentinel does not know the master name in the URL"))

// Sentinels returns u with the sentinels' login in place of the master's.
func Sentinels(u backend.URL) *backend.URL {
	u.Username, u.Password, u.Credentials = u.Params["sentinel_username"], u.Params["sentinel_password"], nil
	return &u
}

// DialSentinel returns a node over the master of the given name.
func DialSentinel(ctx context.Context, u *backend.URL, name string, db int, cfg Config, l Listener) (*Node, error) {
	n := newNode(cfg, l)
	d := &directory{node: n, login: u, db: db, guides: Sentinels(*u), masters: map[string]master{}}
	d.ask = func(ctx context.Context, sentinel *redis.Client) (view, error) {
		return askSentinel(ctx, sentinel, name)
	}
	return n, d.start(ctx, func() {
		for retry := outage.Backoff(cfg.TTL); ; {
			d.follow()
			if !outage.Sleep(n.life, retry.NextBackOff()) {
				return
			}
			if d.refresh(n.life) == nil { // if not, the last master stands
				retry.Reset()
			}
		}
	})
}

func askSentinel(ctx context.Context, sentinel *redis.Client, name string) (view, error) {
	master := redis.NewStringSliceCmd(ctx, "sentinel", "get-master-addr-by-name", name)
	peers := redis.NewMapStringStringSliceCmd(ctx, "sentinel", "sentinels", name) // may be refused
	if err := exchange(ctx, sentinel, master, peers); err != nil {
		return view{}, err
	}
	addr, err := master.Result()
	if errors.Is(err, redis.Nil) || err == nil && len(addr) != 2 {
		err = errNoSuchMaster
	}
	if err != nil {
		return view{}, err
	}
	v := view{shards: []shard{{0, slots - 1, net.JoinHostPort(addr[0], addr[1])}}}
	for _, peer := range peers.Val() {
		v.peers = append(v.peers, net.JoinHostPort(peer["ip"], peer["port"]))
	}
	return v, nil
}

// follow takes its view from the sentinel that last answered, until that fails.
// Keeping to one spares the client going back and forth while they disagree.
func (d *directory) follow() {
	ctx, cancel := context.WithCancel(d.node.life)
	defer cancel()
	d.mu.Lock()
	sentinel := d.connectGuide(ctx, d.view.guide)
	d.mu.Unlock()
	news, err := d.node.openSubscription(sentinel, "+switch-master")
	if err != nil {
		return
	}
	defer news.Close()
	for {
		_, err := receive(news, sentinelPoll)
		if _, refused := errors.AsType[redis.Error](err); err != nil && !refused && !timedOut(err) {
			return
		}
		asking, stop := context.WithTimeout(ctx, d.node.cfg.timeout()/2) // another sentinel must be found within a renewal
		v, err := d.consult(asking, sentinel)
		if stop(); err != nil {
			return
		}
		d.adopt(v)
	}
}
