package etcd

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/coreos/go-semver/semver"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/doctor"
)

func init() { doctor.Register("etcd", examine) }

// A memberReport is what one member says of itself.
type memberReport struct {
	addr      string
	status    *clientv3.StatusResponse
	statusErr error
	// historyErr is the result of a read at the first revision.
	historyErr error
}

func examine(ctx context.Context, e *doctor.Exam) {
	read := func(ctx context.Context, addr string) (memberReport, error) { return readMember(ctx, e.URL, addr) }
	clusters := map[uint64]bool{}
	var answered []string
	for _, m := range doctor.AskAll(ctx, e, "the member's status", e.URL.Hosts, read) {
		if m.statusErr != nil {
			e.Unchecked("the member's version", m.statusErr, m.addr)
		} else {
			checkVersion(e, m.addr, m.status.Version)
			checkHealth(e, m.addr, m.status)
			clusters[m.status.Header.GetClusterId()] = true
			answered = append(answered, m.addr)
		}
		switch {
		case m.historyErr == nil: // etcd does not tell a client its flags
			e.Add(doctor.Warning, "etcd-compaction",
				"The history has never been compacted. Each lock adds to it, and once the quota is full no lock can be taken.",
				"Start etcd with --auto-compaction-retention=1h. If it has that, this ends with the first compaction.", m.addr)
		case !errors.Is(m.historyErr, rpctypes.ErrCompacted):
			e.Unchecked("the member's history", m.historyErr, m.addr)
		}
	}
	if len(clusters) > 1 {
		e.Add(doctor.Danger, "etcd-clusters", "The servers are not members of one cluster, so their clients do not exclude each other.",
			"List the members of one cluster, as etcdctl member list shows them.", answered...)
	}
	e.CheckTTL("Ask for whole seconds, and for at least 1.5 times etcd's --election-timeout.")
}

func checkHealth(e *doctor.Exam, addr string, status *clientv3.StatusResponse) {
	if status.IsLearner {
		e.Add(doctor.Warning, "etcd-learner", "The member is a learner, which serves no locks.", "Promote it, or list the voting members.", addr)
	}
	if slices.ContainsFunc(status.Errors, func(text string) bool { return strings.Contains(text, "NOSPACE") }) {
		e.Add(doctor.Warning, "etcd-full", "The database is out of space. No lock can be taken, and a change of leader ends every hold.",
			"Compact and defragment it, then run etcdctl alarm disarm.", addr)
	}
}

func readMember(ctx context.Context, u *backend.URL, addr string) (memberReport, error) {
	m := memberReport{addr: addr}
	settings, err := u.Settings.Resolve(defaultPrefix)
	if err != nil {
		return m, err
	}
	user, password, err := u.Login(ctx)
	if err != nil {
		return m, err
	}
	dial := func(ctx context.Context, _ string) (net.Conn, error) { return u.Dial(ctx, "tcp", addr) }
	client, err := clientv3.New(clientv3.Config{
		Context: ctx, Endpoints: []string{addr}, Username: user, Password: password, TLS: u.ClientTLS(addr),
		Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(dial)},
	})
	if err != nil {
		return m, err
	}
	defer client.Close()
	_, m.historyErr = client.Get(ctx, *settings.Prefix+"%", clientv3.WithRev(1), clientv3.WithSerializable())
	if ctx.Err() != nil {
		return m, errors.New("it did not answer")
	}
	m.status, m.statusErr = client.Status(ctx, addr)
	return m, nil
}

func checkVersion(e *doctor.Exam, addr, version string) {
	v, err := semver.NewVersion(version)
	if err != nil {
		e.Unchecked("the member's version", err, addr)
		return
	}
	fixed := semver.Version{Major: 3, Minor: 4, Patch: 38}
	if v.Minor == 5 {
		fixed = semver.Version{Major: 3, Minor: 5, Patch: 23}
	}
	if v.LessThan(fixed) {
		e.Add(doctor.Warning, "etcd-lease-bug",
			fmt.Sprintf("In etcd %s, the renewal of a revoked lease can succeed, and in every release a leader that was frozen can revoke a live one. "+
				"This dlock allows for both, but a holder that uses etcdctl lock, concurrency.Mutex or an older dlock can lose its lock untold.", v),
			"Upgrade etcd to 3.4.38, 3.5.23 or the newest release, which cures the first. For the second, move every holder to this dlock.", addr)
	}
}
